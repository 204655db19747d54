"""The versions of the software that a result depends on."""

__version__ = "0.3.0"
MISSING = "missing"
_LIBRARIES = ("torch", "torchvision", "timm", "ray", "mlflow", "pyarrow", "scikit-learn", "pillow")


def versions() -> dict[str, str]:
    """Look up the installed versions, without importing the libraries."""
    import platform
    from importlib import metadata

    found = {"univ-ray": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        installed = next(iter(metadata.distributions(name=name)), None)
        found[name] = installed.version if installed else MISSING
    return found
