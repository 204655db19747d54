"""Train, fuse and score image models.

The public API is the `__all__` of this module, of `univ_ray.linear` and of `univ_ray.zeroshot`.
"""

from univ_ray.api import FitResult, embed, fit, load, load_classifier, review, run
from univ_ray.errors import InputError, StageError
from univ_ray.versions import __version__

__all__ = [
    "FitResult",
    "InputError",
    "StageError",
    "__version__",
    "embed",
    "fit",
    "load",
    "load_classifier",
    "review",
    "run",
]
