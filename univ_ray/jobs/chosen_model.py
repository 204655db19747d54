"""Choosing the saved classifier that a job's report opens with."""

from statistics import fmean

from univ_ray.jobs.comparison import Comparison, Method
from univ_ray.jobs.saved_models import count_megabytes, model_folder
from univ_ray.models.saving import saved_probes
from univ_ray.report.findings import ChosenModel
from univ_ray.storage import Location


def choose_model(comparison: Comparison, saved: Location, out: Location) -> ChosenModel | None:
    """Take the recommended method or, without one, the best on held-out training images.

    Its model is now below `saved`, and will be below `out`. If no method has a network and a
    classifier, there is nothing to predict with, and no choice.
    """
    targets = {m.name: saved_probes(saved / model_folder(m.name)) for m in comparison.methods}
    usable = [
        method
        for method in comparison.methods
        if method.models[0].networks and method.evaluations().keys() & targets[method.name]
    ]
    if recommendation := comparison.recommendation:
        usable = [method for method in usable if method.name == recommendation.method]
    if not usable:
        return None
    method = max(reversed(usable), key=_mean_held_out)  # The later wins a tie, as in diagnoses.
    folder = out / model_folder(method.name)
    target = next(name for name in method.evaluations() if name in targets[method.name])
    is_implied = recommendation and len(targets[method.name]) == 1
    return ChosenModel(
        method.name,
        str(folder),
        count_megabytes(saved, method.name),
        model_argument=(out if recommendation else folder).uri,
        target_argument=None if is_implied else target,
    )


def _mean_held_out(method: Method) -> float:
    diagnostics = (stage.result.diagnostics for stage in method.evaluations().values())
    return fmean(of_target.held_out for of_target in diagnostics if of_target)
