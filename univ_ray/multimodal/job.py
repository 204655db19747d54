"""One space for images and captions, scored by how well each retrieves the other."""

from collections.abc import Sequence
from dataclasses import replace

from univ_ray.config import Preset, variant
from univ_ray.data.captions import Captioned, with_captions
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.feature_files import feature_width
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.evaluation.recall import DEPTHS
from univ_ray.jobs import facts
from univ_ray.jobs.comparison import Comparison, Method, Model, stage_store, vectors
from univ_ray.jobs.models import as_one_network, import_model, model_names
from univ_ray.models.spec import space_file
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.multimodal.settings import NamrankSettings
from univ_ray.multimodal.stages import Align, Correlate, ImageBranch, Texts
from univ_ray.report.findings import Section, Table
from univ_ray.report.plots import line_panels, plot
from univ_ray.runtime.stages import Stage

_PAIRS_ALONE = {"lam_visual": 0, "lam_textual": 0}
METHODS = {
    "namrank": Preset("Ranking in both directions, and classifying each pair's NAMECONs."),
    "ranking": Preset("Ranking in both directions.", {"loss": "ranking", **_PAIRS_ALONE}),
    "one-directional": Preset(
        "Ranking the captions of each image.", {"loss": "ranking", "lam_reverse": 0, **_PAIRS_ALONE}
    ),
    "namecons": Preset(
        "Classifying NAMECONs alone.",
        {"lam_pairs": 0, "lam_visual": 1, "lam_textual": 1, "schedule": "parallel"},
    ),
    "infonce": Preset(
        "A contrastive loss in both directions.", {"loss": "infonce", **_PAIRS_ALONE}
    ),
    "cca": Preset("Regularised canonical correlation analysis.", {"loss": "cca"}),
    "image-to-text": Preset("Regression from images to text features.", {"loss": "image-to-text"}),
    "text-to-image": Preset("Regression from text to image features.", {"loss": "text-to-image"}),
    "two-way": Preset("Each side rebuilt from the other with tied weights.", {"loss": "two-way"}),
}


def plan(settings: NamrankSettings, catalogue: Catalogue) -> Comparison:
    presets = {name: variant(name, METHODS, settings.alignment) for name in settings.methods}
    (path,), (target,) = settings.targets, short_names(settings.targets)
    images = bool(settings.models)
    data = catalogue.once(_read, catalogue, path, images, settings.captions, settings.split_seed)
    base = _image_network(settings, data)
    rows = vectors(Model([base] if base and images else []), target, data.samples, settings)
    texts = Texts(stage_store(settings), data, settings.text, settings.encoder)

    methods = []
    for name, (preset, options) in presets.items():
        if not (options.lam_pairs or options.uses_namecons):
            raise InputError(
                f"{name}: every lambda is zero, so nothing would be learnt. Raise one."
            )
        spaces: list[Stage] = [
            Correlate(name, rows, texts, options)
            if options.loss == "cca"
            else Align(name, rows, texts, options, seed, settings.resources)
            for seed in settings.every_seed
        ]
        model = Model([ImageBranch(base, spaces[0])] if base else [])
        scorers = [{target: space} for space in spaces]
        files = [space_file(spaces[0].folder)]
        methods.append(Method(name, preset.about, [model], scorers, attachments=files))
    return Comparison(
        settings,
        "retrieval between images and captions",
        methods,
        methods[0].name,
        sections=lambda: [_recall_section(methods, target)],
        bounds={"half": max(3, int(sum(data.samples.splits() == "train")) // 2)},
    )


def _read(catalogue: Catalogue, path: str, images: bool, captions: str, seed: int) -> Captioned:
    listing = catalogue.listing(path, images, labelled=False)
    paired = with_captions(listing, locate(captions), seed)

    def splitter(samples: Samples, _: object) -> Samples:
        return with_captions(samples, locate(captions), seed).samples

    samples = catalogue.split(listing, images, "captioned", splitter, seed)
    return replace(paired, samples=replace(samples, skipped=paired.samples.skipped))


def _image_network(settings: NamrankSettings, data: Captioned) -> NetworkStage | None:
    """Return the network that gives the saved model its image features, if one is named."""
    if settings.models and settings.made_by:
        raise InputError("made_by is for ready features. With --model, leave it out.")
    for name in model_names(settings.models or [*filter(None, [settings.made_by])], settings):
        model = import_model(name, settings, data.samples)
        if settings.made_by:
            width = sum(network.width for network in model.networks if isinstance(network, Import))
            if width != (stored := feature_width(data.samples)):
                raise InputError(
                    f"made_by={name}: it gives {width:,} features, and the file has {stored:,}."
                )
        return as_one_network(model)
    return None


def _recall_section(methods: Sequence[Method], target: str) -> Section:
    rows: list[list[str | float]] = []
    curves = {}
    for method in methods:
        mean, *recalls = facts.of_method(method).means(target, "scores").values()
        rows.append([method.name, *(round(value, 1) for value in (*recalls, mean))])
        if isinstance(stage := method.scorers[0][target], Align):
            points = [point for point in stage.result.curve if "validation" in point]
            curves[method.name] = [p["epoch"] for p in points], [p["validation"] for p in points]
    columns = [f"{side} R@{k}" for side in ("captions", "images") for k in DEPTHS]
    panels = {"mean recall (%)": curves}
    return Section(
        "Recall",
        "How often a right caption, or the right image, is among the first K that are found.",
        [Table(["method", *columns, "mean"], rows, file="recalls.csv")],
        [plot("Validation while training", line_panels, "epoch", panels)] if curves else [],
    )
