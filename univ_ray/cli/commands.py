"""The table of commands. Each names the function that it calls, so that `--help` imports none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from univ_ray.cli.flags import Flag, OneOf, positive, settings, top_k


@dataclass(frozen=True)
class Command:
    """A subcommand. Its function's arguments are named as its flags' destinations."""

    function: str  # below `univ_ray`
    about: str
    example: str
    flags: Sequence[Flag | OneOf]
    demo: Path | None = None  # the config that it runs when it is given no data

    @property
    def is_job(self) -> bool:
        """Whether its function only plans a comparison, which `Job` then runs."""
        return self.function.endswith(":plan")


_ANY_MODEL = (
    "a saved model's folder; a timm, torchvision or Hugging Face name; fisher or bow. A+B fuses"
)
_FIT_SOURCES = "labelled images to train on (default: the targets' training splits)"
_FIT_MODELS = "networks to start from; the first is tuned (default: the best for the budget)"
_TEXT_MODEL = "a CLIP- or SigLIP-style one (default: SigLIP 2 base, a download of 1.4 GB)"
_NAMES = "names between commas, or a file with a name and any descriptions on each line"
_SEVERAL = {"nargs": "+", "action": "extend"}
_LIMIT = {"type": positive(float)}
_PAIRS = {"nargs": 2, "action": "append"}
_SOURCE = Flag("--source", "PATH", "labelled images to train on")
_TARGETS = Flag("--target", "PATH", "data to score on", dest="targets", **_SEVERAL)
_MODELS = Flag("--model", "NAME_OR_DIR", _ANY_MODEL, dest="models", **_SEVERAL)
_MODEL = Flag("--model", "NAME_OR_DIR", _ANY_MODEL, required=True)
_REFERENCE = Flag("--reference", "NAME", "the model to compare with (default: the first)")
_SAVED_MODEL = Flag("--model", "DIR", "a saved model's folder", required=True)
_RUN_SETTINGS = settings("max_unreadable, precision, pixel_max, resources.*")
_JOB = (
    Flag("--config", "FILE", "YAML; flags replace its values", type=Path),
    Flag("--out", "DIR", "where results go; stages found there are reused"),
    Flag("--dry-run", "", "print the stages and resources; run nothing"),
    settings("settings, such as train.epochs=5; docs/configuration.md lists them"),
)

_EVERYDAY = {
    "fit": Command(
        "portfolio.job:plan",
        "make the best classifier that your labels and minutes allow",
        "my/birds --minutes 10 --out runs/birds",
        [
            Flag("paths", "PATH", "labelled images in any layout, as for --target", nargs="*"),
            Flag("--source", "PATH", _FIT_SOURCES, dest="sources", **_SEVERAL),
            _TARGETS,
            Flag("--model", "NAME_OR_DIR", _FIT_MODELS, dest="models", **_SEVERAL),
            Flag("--minutes", "N", "the budget, over all runs (default: 10)", type=positive(float)),
            Flag(
                "--max-ms", "N", "the most milliseconds for an image, on one CPU thread", **_LIMIT
            ),
            Flag("--max-mb", "N", "the most megabytes of the exported model", **_LIMIT),
            Flag("--unlabelled", "PATH", "more images, from which a model within the limit learns"),
            *_JOB,
        ],
    ),
    "predict": Command(
        "tools.predict:predict",
        "label new images, with a classifier or by class names alone",
        "--classes heron,egret,wren photos > labels.csv\n"
        "  univ-ray predict --model runs/birds new/ > labels.csv",
        [
            Flag("--model", "NAME_OR_DIR", f"a saved model; with --classes, {_TEXT_MODEL}"),
            Flag("--classes", "NAMES", f"{_NAMES}. Nothing is trained"),
            Flag("--save", "DIR", "save the classifier of --classes, as a model"),
            Flag("--no-correction", "", "with --classes, never correct the classes' bias"),
            Flag("--target", "NAME", "whose classes to use, if it has several probes"),
            top_k("classes for each image", 5),
            Flag("--unknown", "", "decline images that are unlike all training images"),
            Flag("--out", "FILE", "write .parquet or .csv, and resume if it was interrupted"),
            Flag("paths", "PATH", "images, or Parquet files of features", nargs="+"),
            settings("bands, pixel_max, resources.*"),
        ],
    ),
    "export": Command(
        "tools.export:export",
        "write a classifier or a network for use without univ-ray",
        "--model runs/a/models/muldip --target birds --out birds.onnx",
        [
            _MODEL,
            Flag("--target", "NAME", "whose classifier to put on the features"),
            Flag(
                "--out",
                "FILE.onnx",
                "a file; for other formats, a folder",
                required=True,
            ),
            Flag(
                "--format",
                "FORMAT",
                "onnx (default); for a classifier also timm, transformers, or mlflow to serve it",
                dest="file_format",
                choices=["onnx", "timm", "transformers", "mlflow"],
                default="onnx",
            ),
            Flag(
                "--input",
                "FORM",
                "what ONNX takes: image (default), a batch of images of one size, or resized ones",
                dest="input_form",
                choices=["image", "batch", "resized"],
                default="image",
            ),
            Flag("--unknown", "", "let ONNX decline images that are unlike all training images"),
            Flag("--images", "PATH", "validation images, on which int8 is calibrated and checked"),
            settings("precision=int8"),
        ],
    ),
    "inspect": Command(
        "tools.inspect:inspect",
        "show how a data set is read: classes, splits, unreadable files",
        "birds --sheet birds.png",
        [
            Flag("path", "PATH", "a data set in any layout"),
            Flag("--json", "", "print everything, as JSON", dest="as_json"),
            Flag("--sheet", "FILE.png", "write a contact sheet"),
            settings("corrections, group_column, group_pattern, pixel_max"),
        ],
    ),
    "review": Command(
        "audit_labels.job:review",
        "use a model to find wrong labels, duplicates and outliers",
        "birds --out runs/r",
        [
            Flag("path", "PATH", "labelled images, or a Parquet file of their features"),
            Flag("--model", "NAME_OR_DIR", f"{_ANY_MODEL} (default: DINOv2-small)"),
            Flag("--out", "DIR", "where results go; features found there are reused"),
            settings("cache, corrections, precision, group_column, resources.*"),
        ],
    ),
    "browse": Command(
        "tracking.browse:browse",
        "open a job's runs, curves and models in MLflow's UI",
        "runs/birds",
        [
            Flag("out", "OUT", "a job's --out, also after it was moved or copied"),
            Flag("--port", "N", "on 127.0.0.1 (default: 5000)", type=positive(int), default=5000),
        ],
    ),
    "transfer": Command(
        "transfer.job:plan",
        "compare the models that you name on your data, all frozen",
        "--model timm/resnet18.a1_in1k facebook/dinov2-small --target birds --out runs/b",
        [_MODELS, _TARGETS, _REFERENCE, *_JOB],
    ),
    "add-classes": Command(
        "zeroshot.add_classes:add_classes",
        "give a classifier new classes, with no training",
        "--model runs/f --classes okapi,tapir --out more\n"
        "  univ-ray add-classes --model runs/f --images okapi okapis/ --out more",
        [
            _SAVED_MODEL,
            Flag("--target", "NAME", "whose classes to add to, if it has several probes"),
            OneOf(
                Flag("--classes", "NAMES", _NAMES),
                Flag("--describe", ("NAME", "TEXT"), "a new class in words", **_PAIRS),
                Flag("--images", ("NAME", "PATH"), "a new class by its images", **_PAIRS),
                Flag("--attributes", "FILE", "a row for each new class"),
                required=True,
            ),
            Flag("--out", "DIR", "a new folder for the new model", required=True),
        ],
    ),
    "embed": Command(
        "jobs.embed:embed",
        "write each image's feature vector to a Parquet file",
        "--model runs/a/models/muldip photos --out f.parquet",
        [
            _MODEL,
            Flag("path", "PATH", "images, with or without labels"),
            Flag("--out", "FILE.parquet", "the file to write", required=True),
            _RUN_SETTINGS,
        ],
    ),
    "search": Command(
        "multimodal.search:search",
        "find images by a sentence, a concept or an example",
        "--collection photos --index photos.parquet --text 'a dog in the snow'\n"
        "  univ-ray search --index photos.parquet --image dog.jpg --sheet hits.png",
        [
            Flag("--model", "NAME_OR_DIR", f"{_ANY_MODEL} (default: SigLIP 2 base)"),
            Flag("--collection", "PATH", "the images to search or to index"),
            Flag("--index", "FILE.parquet", "the index to write or to query"),
            OneOf(
                Flag("--image", "FILE", "find what is like this image"),
                Flag("--concept", "NAME", "with a text tower, or a model of `semantic`"),
                Flag("--text", "SENTENCE", "with a text tower, or a model of `namrank`"),
            ),
            Flag("--captions", "FILE", "find --image's captions among these"),
            Flag("--sheet", "FILE.png", "write a contact sheet of the hits"),
            top_k("hits", 10),
            _RUN_SETTINGS,
        ],
    ),
    "describe": Command(
        "semantic.describe:describe",
        "list the concepts that each image shows",
        "photos\n  univ-ray describe --model runs/s/models/cbs heron.jpg",
        [
            Flag("--model", "NAME_OR_DIR", f"a model of `semantic`, or {_TEXT_MODEL}"),
            Flag("--concepts", "NAMES", f"{_NAMES} (default: 10,450 WordNet nouns)"),
            top_k("concepts for each level", 5),
            Flag("paths", "IMAGE", "files or folders", nargs="+"),
            settings("bands, pixel_min, pixel_max"),
        ],
    ),
}

_PAPERS = {
    "muldip": Command(
        "muldip.job:plan",
        "train several networks and fuse them (MulDiP-Net), or run the demo",
        "--source photos --target birds --target shops.csv --out runs/a train.epochs=20",
        [_SOURCE, _TARGETS, *_JOB],
        demo=Path(__file__).parents[1] / "muldip/demo.yaml",
    ),
    "analyze": Command(
        "muldip.analyze:plan",
        "run muldip, and show how its networks' filters differ",
        "--config configs/demo.yaml",
        [_SOURCE, _TARGETS, *_JOB],
    ),
    "semantic": Command(
        "semantic.job:plan",
        "describe images by a few concept detectors (CBS, D-CL)",
        "--source photos --model timm/resnet18.a1_in1k --target birds --out runs/s",
        [_SOURCE, _MODELS, _TARGETS, *_JOB],
    ),
    "namrank": Command(
        "multimodal.job:plan",
        "learn one space for images and their captions (NAMRank)",
        "--model facebook/dinov2-small --target photos captions=captions.csv --out runs/n",
        [_MODELS, _TARGETS, *_JOB],
    ),
    "linear": Command(
        "sgd.job:plan",
        "compare SGD objectives for linear classifiers on fixed features",
        "--target features.parquet --out runs/c 'methods=[w-ovr,war,w-ovr:pq=8]'",
        [_MODELS, _TARGETS, *_JOB],
    ),
    "zeroshot": Command(
        "zeroshot.job:plan",
        "score classes that have no training images, as by attributes",
        "--model facebook/dinov2-small --target birds attributes=birds.csv unseen=rare.txt",
        [_MODELS, _TARGETS, *_JOB],
    ),
    "tune": Command(
        "tuning.job:tune",
        "search the hyperparameters of transfer or of a job above",
        "--config configs/demo.yaml --out runs/d 'search.over=[lambda,alpha]' search.trials=8",
        [_SOURCE, _MODELS, _TARGETS, *_JOB],
    ),
    "score": Command(
        "tools.score:score",
        "compute universality scores from a table of results",
        "results.csv --reference resnet",
        [
            Flag("table", "TABLE.csv", "a row per method, or a scores.csv"),
            Flag("--reference", "NAME", "the method to compare with", default="reference"),
            Flag(
                "--maximum",
                "MAXIMUM",
                "the best possible score (default: 100)",
                type=positive(float),
            ),
        ],
    ),
}

_CLUSTERS = {
    "doctor": Command(
        "tools.doctor:doctor",
        "check the nodes, GPUs, storage and MLflow before a long job",
        "--out s3://BUCKET/runs/a",
        [
            Flag("--out", "PATH", "a folder or bucket that every node must reach"),
            settings("resources.*, tracking.*"),
        ],
    ),
}

# As `--help` lists them, under these headings.
GROUPS = {
    "everyday use": _EVERYDAY,
    "the papers' methods": _PAPERS,
    "clusters (submit a job with: ray job submit -- python jobs/muldip.py ...)": _CLUSTERS,
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
