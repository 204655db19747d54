"""Linear classifiers on frozen features."""

from univ_ray.linear.probe import LinearProbe

__all__ = ["LinearProbe"]
