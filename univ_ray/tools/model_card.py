"""The README.md of an exported folder: its use, data, score, licence and limits."""

import json
import re

import numpy as np
import yaml

from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.models.licences import find_licence
from univ_ray.models.spec import NetworkSpec
from univ_ray.tools.job_records import count_labels, read_scores
from univ_ray.versions import __version__

_LOADING = {
    "timm": """\
import timm
from PIL import Image, ImageOps

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
classes = model.pretrained_cfg["label_names"]
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
logits = model(transform(image)[None])[0].detach()
""",
    "transformers": """\
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("FOLDER")
processor = AutoImageProcessor.from_pretrained("FOLDER")
classes = model.config.id2label
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
logits = model(**processor(image, return_tensors="pt")).logits[0].detach()
""",
}
_LISTED_CLASSES = 100
UNEQUAL_CLASSES = (
    "Its classes are of unequal size. It was scored by the class that fits an image best, however "
    "rare, and that need not be the likeliest one, which other tools show"
)


def weighs_classes_alike(classifier: ImageClassifier) -> bool:
    """Say whether its label can differ from the class with the greatest probability."""
    return not classifier.multi_label and bool(np.ptp(classifier.probe.calibrated.offset))


def format_card(
    classifier: ImageClassifier, network: NetworkSpec, library: str, needs_timm: bool
) -> str:
    """Word the model card of a classifier with this one network, in the Hub's form."""
    licence = find_licence(network)
    base = network.backbone.removeprefix("transformers/")
    header = {"library_name": library, "pipeline_tag": "image-classification"}
    header |= {"license": licence} if licence else {}
    classes = classifier.probe.classes
    listed = ", ".join(map(_escape, classes[:_LISTED_CLASSES]))
    more = ", and the others in `config.json`" if len(classes) > _LISTED_CLASSES else ""
    labels = count_labels(classifier.folder, classifier.target)
    images = f"{labels:,} labelled images" if labels else "labelled images"
    score = read_scores(classifier.folder, classifier.target).get(classifier.folder)
    code = _LOADING[library] + _format_decision(classifier)
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A classifier of {_escape(classifier.target)}",
        f"A linear head on {_escape(base)} at {network.view.size} pixels, made with univ-ray "
        f"{__version__}. It needs {'transformers and timm' if needs_timm else library}.",
        f"```python\n{code}```",
        "## Data",
        f"It learnt from {images} of the data set {_escape(classifier.target)}. "
        f"Its {len(classes):,} classes are {listed}{more}.",
        "## Score",
        f"On images of that data set that it had not learnt from: {score}."
        if score
        else "None is recorded, since it was exported from outside its job's output folder.",
        "## Licence",
        f"The pretrained weights of {_escape(base)} are under "
        f"{licence or 'the licence that their own page states'}. "
        "The terms of the images that it learnt from may apply too.",
        "## Limits",
        "\n".join(f"- {limit}." for limit in _list_limits(classifier)),
    ]
    return "\n\n".join(sections) + "\n"


def _format_decision(classifier: ImageClassifier) -> str:
    """Write the code that goes from the logits to what `predict` gives."""
    calibration = classifier.probe.calibrated
    if calibration.thresholds:
        return (
            "probabilities = logits.sigmoid()\n"
            f"thresholds = {_format_numbers(calibration.thresholds)}\n"
            "label = [classes[i] for i, low in enumerate(thresholds) if probabilities[i] >= low]\n"
        )
    if not weighs_classes_alike(classifier):
        return "probabilities = logits.softmax(0)\nlabel = classes[int(logits.argmax())]\n"
    return (
        "probabilities = logits.softmax(0)\n"
        f"log_priors = logits.new_tensor({_format_numbers(calibration.offset)})\n"
        "label = classes[int((logits - log_priors).argmax())]\n"
    )


def _list_limits(classifier: ImageClassifier) -> list[str]:
    limits = [
        "The score holds for images like those of its data set. Another camera, place or "
        "population can lower it",
        "It answers from its classes for any image, however unrelated",
        'It takes 8-bit RGB images. `convert("RGB")` clips 16-bit files, and does not put '
        "transparent parts on white",
    ]
    if not classifier.probe.calibration:
        limits.append("Its probabilities are not calibrated")
    if weighs_classes_alike(classifier):
        limits.append(f"{UNEQUAL_CLASSES}. The code above gives the scored label")
    return limits


def _format_numbers(values: float | list[float]) -> str:
    return json.dumps(np.round(values, 5).tolist())


def _escape(text: str) -> str:
    """Keep a user's text from being read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>~$|&#])", r"\\\1", " ".join(text.split()))
