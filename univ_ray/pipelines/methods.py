"""The methods. Each is a recipe that says which networks are fused; a new one goes here."""

from __future__ import annotations

from collections.abc import Callable

from univ_ray.pipelines.workshop import Workshop
from univ_ray.runtime.train import Train


def reference(shop: Workshop) -> list[Train]:
    """One network on the original labels."""
    return [shop.network("original")]


def ensemble(shop: Workshop) -> list[Train]:
    """As many networks as there are source problems, all on the original labels."""
    return [shop.network("original", replica) for replica in range(len(shop.problems))]


def fsft(shop: Workshop) -> list[Train]:
    """The reference, with its last layers trained again (FSFT)."""
    return shop.refocused(reference(shop))


def mucale(shop: Workshop) -> list[Train]:
    """One network for each source problem."""
    return [shop.network(problem) for problem in shop.problems]


def muldip(shop: Workshop) -> list[Train]:
    """One network for each source problem, each after FSFT."""
    return shop.refocused(mucale(shop))


METHODS: dict[str, Callable[[Workshop], list[Train]]] = {
    recipe.__name__: recipe for recipe in (reference, ensemble, fsft, mucale, muldip)
}
