"""The record of an unfinished ingest's shards, by which the next attempt keeps them."""

from collections.abc import Collection
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter

from univ_ray.data.samples import Skipped
from univ_ray.data.shards import Piece
from univ_ray.runtime.checksums import checksums
from univ_ray.storage import Location
from univ_ray.threads import IN_FLIGHT, ahead

_RECEIPTS = "receipts"


@dataclass(frozen=True)
class Receipt:
    """What became of the rows from `start` to `stop`. It is written after their shards."""

    start: int
    stop: int
    shards: list[Piece]
    checksums: dict[str, int]  # by file
    unreadable: list[Skipped]

    def save(self, folder: Location) -> None:
        (folder / _RECEIPTS / f"{self.start}.json").write_json(asdict(self))


def recover_receipts(folder: Location, spans: Collection[tuple[int, int]]) -> list[Receipt]:
    """Return the receipts whose shards are intact, and delete every other file in the folder.

    Only receipts for one of these `spans` of rows count, so that no two shards overlap.
    """
    (folder / _RECEIPTS).mkdir()
    stored = ahead(Location.read_json, (folder / _RECEIPTS).children(), IN_FLIGHT)
    receipts = TypeAdapter(list[Receipt]).validate_python(list(filter(None, stored)))
    actual = checksums(folder)
    receipts = [
        receipt
        for receipt in receipts
        if (receipt.start, receipt.stop) in spans and receipt.checksums.items() <= actual.items()
    ]
    for name in actual.keys() - {name for receipt in receipts for name in receipt.checksums}:
        (folder / name).remove()
    return receipts


def remove_receipts(folder: Location) -> None:
    (folder / _RECEIPTS).remove_dir()
