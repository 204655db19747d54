"""Linear classifiers on frozen features."""

from univ_ray.linear.probe import LinearProbe
from univ_ray.linear.sgd import SGDLinear

__all__ = ["LinearProbe", "SGDLinear"]
