"""The `--out` of a fit stands for the model that it recommends."""

from univ_ray.errors import InputError
from univ_ray.storage import Location

SUMMARY_FILE = "summary.json"
_DEFAULT_MODEL = "models/fitted"


def resolve_model(name: str) -> str:
    """Return the recommended model's folder if `name` is a fit's output, and else `name`."""
    out = Location.of(name)
    if not (out / "models").is_dir() or (out / "model.json").exists():
        return name
    summary = (out / SUMMARY_FILE).read_json()
    if not isinstance(summary, dict) or not isinstance(summary.get("model"), str):
        return (out / _DEFAULT_MODEL).uri if (out / _DEFAULT_MODEL).is_dir() else name
    folder = out / summary["model"]
    if not folder.is_dir():
        raise InputError(
            f"{out / SUMMARY_FILE}: it recommends {summary['model']}, which is missing. "
            "Run the fit again, or give a model's own folder."
        )
    return folder.uri
