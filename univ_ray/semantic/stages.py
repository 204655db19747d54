"""The stages of semantic features: parts of a bank, and signatures made from cached features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from univ_ray.data.shards import Shards, VectorCodec, vector_codec, write_shard
from univ_ray.errors import InputError
from univ_ray.keys import key_values
from univ_ray.models.features import Features, FeatureStage
from univ_ray.models.names import is_saved_model
from univ_ray.models.spec import SignatureSpec, signature_of, weights_file
from univ_ray.models.stages import Composed, Import, NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.semantic.concepts import Concept
from univ_ray.semantic.settings import DetectorSettings
from univ_ray.storage import Location, digest

_BANK_FILE = "bank.safetensors"


@dataclass(frozen=True)
class Concepts:
    """A bank's concepts, as `SignatureSpec` has them."""

    names: list[str]
    nodes: list[str]
    exclusive: int


@dataclass(frozen=True)
class Stored:
    """The mean size of one image's signature."""

    kept: float  # values
    bytes: float


class ReadyBank(Stage[Concepts]):
    """Copies a saved model's bank, or a pretrained classifier's output layer."""

    kind = "bank"
    on_driver = True

    def __init__(self, model: Import) -> None:
        super().__init__(model.store, model.label, {"of": model.key})
        self.model = model
        self.name = model.network.name

    def concepts(self) -> Concepts:
        """List the bank's concepts, which needs no weights."""
        if self.done:
            return self.result
        if is_saved_model(self.name):
            spec = signature_of(self.name)
            return Concepts(spec.names, spec.nodes, spec.exclusive)
        from univ_ray.models.pretrained import output_classes

        names, nodes = output_classes(self.name)
        return Concepts(names, nodes, exclusive=len(names))

    def run(self, plan: Plan) -> Concepts:
        if is_saved_model(self.name):
            tensors = safetensors.numpy.load(weights_file(Location.of(self.name)).read_bytes())
            weights = [tensors[f"backbone.head.bank.{part}"] for part in ("weight", "bias")]
        else:
            from univ_ray.models.pretrained import output_layer

            layer = output_layer(self.name)
            if getattr(layer, "in_features", None) != self.model.width:
                raise InputError(
                    f"{self.name}: its classifier does not read its features. Choose another."
                )
            weights = [weight.detach().numpy() for weight in layer.parameters()]
        write_bank(self.folder, *weights)
        return self.concepts()


class Detectors(Stage):
    """Trains one block of concepts. Blocks train side by side; no later one changes them."""

    kind = "detectors"
    uses_gpu = True

    def __init__(
        self, features: Features, concepts: Sequence[Concept], settings: DetectorSettings, seed: int
    ) -> None:
        self.features = features
        self.settings = settings
        self.seed = seed
        self.classes = [concept.classes for concept in concepts]
        inputs = {"concepts": digest(self.classes), "seed": seed, **key_values(settings)}
        label = f"for {concepts[0].name.partition(',')[0]} and {len(concepts) - 1} more"
        super().__init__(features.store, label, inputs, [features], 2 * len(features.data.samples))

    def run(self, plan: Plan) -> None:
        block = (
            self.features.shards,
            self.features.data.groups,
            self.classes,
            self.settings,
            self.seed,
        )
        run_remotely(plan, _train_detectors, *block, plan.device, self.folder)


class SignatureNetwork(Composed):
    def __init__(self, base: NetworkStage, bank: Sequence[Stage], spec: SignatureSpec) -> None:
        super().__init__([base], "signature", spec.to_config(), bank)
        self.bank = bank

    def head(self) -> tuple[Mapping[str, Any] | None, dict[str, np.ndarray]]:
        return self.config, _read_bank([part.folder for part in self.bank])


class Signatures(FeatureStage):
    """What a `SignatureNetwork` would extract, with no further pass through its backbone."""

    kind = "signatures"
    uses_gpu = True

    def __init__(
        self, name: str, features: FeatureStage, bank: Sequence[Stage], spec: SignatureSpec
    ) -> None:
        self.features = features
        self.data = features.data
        self.network = SignatureNetwork(features.network, bank, spec)
        self.bank = bank
        self.spec = spec
        label = f"{name} of {self.data.label}"
        inputs = {"spec": digest(spec.to_config())}
        super().__init__(features.store, label, inputs, [features, *bank], self.data.size / 4)

    @property
    def codec(self) -> VectorCodec:
        return vector_codec(len(self.spec.names), self.spec.rule != "dense")

    @property
    def computed_in(self) -> str:
        return self.features.computed_in

    def run(self, plan: Plan) -> Stored:
        given = self.features.shards, [part.folder for part in self.bank], self.spec
        stored, self.checksums = run_remotely(
            plan, write_signatures, *given, self.codec, plan.device, self.folder
        )
        return stored


def write_signatures(
    features: Shards,
    bank: list[Location],
    spec: SignatureSpec,
    codec: VectorCodec,
    device: str,
    out: Location,
) -> tuple[Stored, dict[str, int]]:
    """Write the signatures of each shard. Return their size, and the files' checksums."""
    import torch

    from univ_ray.models.devices import upload
    from univ_ray.models.signatures import Signature

    weights = {name: torch.tensor(value) for name, value in _read_bank(bank).items()}
    width = weights["bank.weight"].shape[1]
    signature = Signature(spec, width).requires_grad_(False)
    signature.to(device).load_state_dict(weights)
    kept = size = 0
    checksums = {}
    for piece in features.pieces:
        rows, vectors = features.read(piece)
        shape = (-1, vectors.shape[1] // width, width) if spec.pooling else (-1, width)
        whole = upload(vectors, torch.device(device)).view(shape)
        encoded = []
        for batch in whole.split(signature.rows_at_once(vectors.shape[1] // width)):
            values = signature(batch).cpu().numpy()
            encoded.append(codec.encode(values))
            kept += int(np.count_nonzero(values))
        rows = rows.append_column("features", pa.concat_arrays(encoded))
        checksums[piece.file] = write_shard(out / piece.file, rows)
        size += _stored_bytes(out / piece.file)
    return Stored(kept / features.rows, size / features.rows), checksums


def _stored_bytes(file: Location) -> int:
    """Count the bytes of a shard's `features` column."""
    about = pq.read_metadata(file.open()).to_dict()
    columns = (column for group in about["row_groups"] for column in group["columns"])
    return sum(c["total_compressed_size"] for c in columns if "features" in c["path_in_schema"])


def _train_detectors(
    shards: Shards,
    groups: np.ndarray | None,
    concepts: list[list[int]],
    settings: DetectorSettings,
    seed: int,
    device: str,
    out: Location,
) -> None:
    from univ_ray.semantic.detectors import examples, fit_detectors

    listing = shards.listing()
    chosen, truth = examples(listing, concepts, settings, seed)
    wanted = listing["row"].to_numpy()[chosen]
    read = map(shards.read, shards.pieces)
    features = np.concatenate([part[np.isin(rows["row"], wanted)] for rows, part in read])
    their_groups = None if groups is None else groups[wanted]
    weights, biases, _ = fit_detectors(features, truth, settings.lam, device, their_groups)
    write_bank(out, weights, biases)


def write_bank(folder: Location, weights: np.ndarray, biases: np.ndarray) -> None:
    tensors = {"bank.weight": np.ascontiguousarray(weights), "bank.bias": biases}
    (folder / _BANK_FILE).write_bytes(safetensors.numpy.save(tensors))


def _read_bank(folders: Sequence[Location]) -> dict[str, np.ndarray]:
    parts = [safetensors.numpy.load((folder / _BANK_FILE).read_bytes()) for folder in folders]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
