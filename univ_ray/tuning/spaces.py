"""Search spaces: for a setting, `LOW..HIGH`, `log LOW..HIGH`, or a list of values."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from univ_ray.config import apply_changes, flatten, setting_names, validate_settings
from univ_ray.errors import InputError, suggest
from univ_ray.jobs.settings import JobSettings
from univ_ray.runtime.search import Range
from univ_ray.settings import Listed, Section

# A setting, its short name, and its range. A job's `Comparison.bounds` fill the braces.
READY = {
    "probe.lam": ("lambda", "log 1e-7..1e-2"),
    "probe.rho": ("rho", "log 0.01..0.5"),
    "probe.step": ("step", "log 0.01..10"),
    "fsft.alpha": ("alpha", "log 0.01..1"),
    "clusters": ("clusters", "log 2..{half}"),
    "embedding.lam": ("lambda", "log 1e-6..0.1"),
    "embedding.step": ("step", "log 0.002..0.2"),
    "embedding.mu": ("mu", "log 1e-4..1"),
    "signature.alpha": ("alpha", "log {least_alpha}..{most_alpha}"),
    "signature.subordinates": ("k", "log 1..{concepts}"),
    "signature.top_k": ("top_k", "log 1..{concepts}"),
    "alignment.lam_reverse": ("lambda_reverse", "log 0.25..4"),
    "alignment.lam_visual": ("lambda_visual", "log 1e-4..0.1"),
    "alignment.lam_textual": ("lambda_textual", "log 1e-4..0.1"),
    "alignment.margin": ("margin", "log 0.05..0.5"),
    "alignment.visual_clusters": ("visual_clusters", "log 2..{half}"),
    "alignment.textual_clusters": ("textual_clusters", "log 2..{half}"),
}
# These decide what the score means, so a higher one would not be a better setting.
_FIXED = {
    *("targets", "seed", "seeds", "split_seed", "score_on", "shots", "unseen", "generalised"),
    *("captions", "group_column", "group_pattern", "pixel_min", "pixel_max", "bands"),
    *("probe.metric", "probe.retrieved", "probe.shots"),
}


class SearchSettings(Section):
    job: str | None = None
    """The job to search. By default, the one that the settings fit."""
    over: Listed[str] = []
    """Ready search spaces, by name."""
    space: dict[str, Any] = {}
    """A range or a list for any setting."""
    method: str | None = None
    """The method whose validation score is raised. By default, the job's last."""
    trials: PositiveInt = 16
    """The number of trials."""
    concurrent: PositiveInt | None = None
    """The most trials at a time. By default, as many as fit."""
    stop_early: bool = True
    """Stop poor trials before they have seen every target."""


class TuneSettings(Section):
    """The settings of `tune`. It also takes those of the job that it searches."""

    search: SearchSettings = SearchSettings()


def search_space(
    search: SearchSettings, settings: JobSettings, bounds: Mapping[str, float]
) -> dict[str, Range]:
    known = setting_names(type(settings))
    ready = {alias: name for name, (alias, _) in READY.items() if name in known}
    given = flatten(search.space)
    for alias in search.over:
        name = ready.get(alias, alias)
        if name not in ready.values() and name not in given:
            raise InputError(
                f"search.over: there is no ready space {alias!r}. {suggest(alias, ready)} "
                "For any other setting, give a range, as in search.space.train.epochs=5..20"
            )
        given.setdefault(name, READY.get(name, ("", ""))[1].format(**bounds))
    if not given:
        raise InputError(
            f"Nothing to search. Set search.space, or search.over=[{','.join(ready)}]."
        )
    if "retrieval" in given.get("probe.protocol", ()):
        raise InputError("probe.protocol=retrieval has a metric of its own. Leave it out.")
    if fixed := given.keys() & _FIXED:
        raise InputError(f"{min(fixed)} changes what is measured, so it cannot be searched.")
    return {name: _range(name, text, settings) for name, text in given.items()}


def with_values(settings: JobSettings, values: Mapping[str, Any]) -> JobSettings:
    return validate_settings(
        type(settings), apply_changes(settings.model_dump(exclude_unset=True), values)
    )


def _range(name: str, text: Any, settings: JobSettings) -> Range:
    def parse(value: Any) -> Any:
        parsed = flatten(with_values(settings, {name: value}).model_dump())[name]
        return parsed[0] if isinstance(parsed, list) and len(parsed) == 1 else parsed

    if isinstance(text, list) and not any(isinstance(value, list | dict) for value in text):
        choices = tuple(dict.fromkeys(map(parse, text)))
        if len(choices) > 1:
            return Range(choices, "choice")
    elif match := re.fullmatch(r"(log +)?(\S+?) *\.\. *(\S+)", str(text).strip()):
        low, high = parse(match[2]), parse(match[3])
        numbers = all(type(end) in (int, float) for end in (low, high))
        if numbers and low < high and (low > 0 or not match[1]):
            return Range((low, high), "log" if match[1] else "linear")
    raise InputError(
        f"search.space.{name}={text}: write a rising range such as 0..1, one above zero such as "
        "'log 1e-5..0.1', or several values such as [a,b]."
    )
