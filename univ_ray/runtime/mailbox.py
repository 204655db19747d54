"""The actor through which a driver reaches a worker group. It imports nothing, to start soon."""

import asyncio
from collections import defaultdict


class Mailbox:
    """Passes pickled calls and answers on, so that it needs none of their modules."""

    def __init__(self) -> None:
        self.letters: dict[tuple[str, int], asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)

    async def put(self, kind: str, rank: int, letter: bytes) -> None:
        self.letters[kind, rank].put_nowait(letter)

    async def take(self, kind: str, rank: int) -> bytes:
        return await self.letters[kind, rank].get()
