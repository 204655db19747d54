"""The commands and their flags, as `--help` shows them."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from univ_ray import __version__

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")
_MODEL_HELP = (
    "a saved model's folder; a timm, torchvision or Hugging Face name; fisher or bow. A+B fuses"
)
_SETTINGS_HELP = "settings, such as train.epochs=5; docs/configuration.md lists them"
_SEVERAL = {"nargs": "+", "action": "extend"}
_JOB_FLAGS: dict[str, dict[str, Any]] = {
    "--source": {"metavar": "PATH", "help": "labelled images to train on"},
    "--target": {"dest": "targets", "metavar": "PATH", "help": "data to score on", **_SEVERAL},
    "--model": {"dest": "models", "metavar": "NAME_OR_DIR", "help": _MODEL_HELP, **_SEVERAL},
    "--reference": {"metavar": "NAME", "help": "the model to compare with (default: the first)"},
    "--config": {"metavar": "FILE", "type": Path, "help": "YAML; flags replace its values"},
    "--out": {"metavar": "DIR", "help": "where results go; stages found there are reused"},
    "--dry-run": {"action": "store_true", "help": "print the stages and resources; run nothing"},
}


def split_settings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Set KEY=VALUE apart, wherever it stands; argparse would take it for one more --target."""
    words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        takes_one = previous.startswith("--") and "=" not in previous and previous != "--dry-run"
        is_value = takes_one or os.path.exists(word)  # noqa: PTH110
        (overrides if _SETTING.match(word) and not is_value else words).append(word)
    return words, overrides


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univ-ray", description="Train, fuse and score frozen image representations."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=about,
            description=f"{about[0].upper()}{about[1:]}.",
            epilog=f"example:\n  univ-ray {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def job(name: str, flags: str, about: str, example: str) -> None:
        sub = command(name, about, example)
        for flag in (*flags.split(), "--config", "--out", "--dry-run"):
            sub.add_argument(flag, **_JOB_FLAGS[flag])
        sub.add_argument(
            "settings", metavar="KEY=VALUE", nargs="*", default=[], help=_SETTINGS_HELP
        )

    def top_k(sub: argparse.ArgumentParser, what: str, default: int) -> None:
        about = f"{what} (default: {default})"
        sub.add_argument("--top-k", metavar="K", type=_positive(int), default=default, help=about)

    def run_settings(sub: argparse.ArgumentParser) -> None:
        about = "max_unreadable, precision, resources.*"
        sub.add_argument("settings", metavar="KEY=VALUE", nargs="*", default=[], help=about)

    job(
        "muldip",
        "--source --target",
        "train a fused representation and measure how it transfers; with no data, run the demo",
        "--source photos --target birds --target shops.csv --out runs/a train.epochs=20",
    )
    job(
        "transfer",
        "--model --target --reference",
        "score pretrained or saved models on targets",
        "--model timm/resnet18.a1_in1k facebook/dinov2-small --target birds --out runs/b",
    )
    job(
        "linear",
        "--model --target",
        "train linear classifiers by SGD, on a model's features or on files of ready ones",
        "--target features.parquet --out runs/c 'methods=[w-ovr,war,w-ovr:pq=8]'",
    )
    job(
        "analyze",
        "--source --target",
        "run muldip, and show how the filters of its networks differ",
        "--config configs/demo.yaml",
    )
    job(
        "zeroshot",
        "--model --target",
        "recognise classes with no training images, from attributes, a hierarchy or text",
        "--model facebook/dinov2-small --target birds attributes=birds.csv unseen=rare.txt",
    )
    job(
        "semantic",
        "--source --model --target",
        "train a bank of concept detectors, and score sparse signatures of named concepts",
        "--source photos --model timm/resnet18.a1_in1k --target birds --out runs/s",
    )
    job(
        "namrank",
        "--model --target",
        "learn one space for images and their captions",
        "--model facebook/dinov2-small --target photos captions=captions.csv --out runs/n",
    )
    job(
        "tune",
        "--source --model --target",
        "search any job's settings on validation data, and test the best",
        "--config configs/demo.yaml --out runs/d 'search.over=[lambda,alpha]' search.trials=8",
    )

    sub = command(
        "doctor", "check that a job can run on this machine or cluster", "--out s3://BUCKET/runs/a"
    )
    sub.add_argument("--out", metavar="PATH", help="a folder or bucket that every node must reach")
    about = "resources.*, tracking.*"
    sub.add_argument("settings", metavar="KEY=VALUE", nargs="*", default=[], help=about)

    sub = command(
        "score",
        "print universality scores for a table of results",
        "results.csv --reference resnet",
    )
    sub.add_argument("table", metavar="TABLE.csv", help="a row per method, or a scores.csv")
    sub.add_argument(
        "--reference", metavar="NAME", default="reference", help="the method to compare with"
    )
    sub.add_argument(
        "--maximum", type=_positive(float), help="the best possible score (default: 100)"
    )

    sub = command("inspect", "count and check a data set's images", "birds --sheet birds.png")
    sub.add_argument("path", metavar="PATH", help="a data set in any layout")
    sub.add_argument("--json", action="store_true", help="print everything, as JSON")
    sub.add_argument("--sheet", metavar="FILE.png", type=Path, help="write a contact sheet")

    sub = command(
        "embed",
        "write the features of images",
        "--model runs/a/models/muldip photos --out f.parquet",
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", required=True, help=_MODEL_HELP)
    sub.add_argument("path", metavar="PATH", help="images, with or without labels")
    sub.add_argument("--out", metavar="FILE.parquet", required=True, help="the file to write")
    run_settings(sub)

    sub = command(
        "predict",
        "label images, as CSV; an SVM's scores are margins, and may all be negative",
        "--model runs/a/models/muldip --target birds new/ > labels.csv",
    )
    sub.add_argument("--model", metavar="DIR", required=True, help="a saved model's folder")
    sub.add_argument(
        "--target", metavar="NAME", help="whose classes to use, if it has several probes"
    )
    top_k(sub, "classes for each image", 5)
    sub.add_argument("path", metavar="PATH", nargs="+", help="images, or Parquet files of features")

    sub = command("describe", "print the concepts in images", "--model runs/s/models/cbs heron.jpg")
    sub.add_argument("--model", metavar="DIR", required=True, help="a model of `semantic`")
    top_k(sub, "concepts for each level", 5)
    sub.add_argument("path", metavar="IMAGE", nargs="+", help="files or folders")

    sub = command(
        "search",
        "build an index of images, and query it by an image, a concept or a sentence",
        "--model runs/n/models/namrank --collection photos --index photos.parquet\n"
        "  univ-ray search --index photos.parquet --text 'a dog in the snow' --sheet hits.png",
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", help=_MODEL_HELP)
    sub.add_argument("--collection", metavar="PATH", help="the images to index")
    sub.add_argument("--index", metavar="FILE.parquet", help="the index to write or to query")
    given = sub.add_mutually_exclusive_group()
    given.add_argument("--image", metavar="FILE", help="find what is like this image")
    given.add_argument("--concept", metavar="NAME", help="with a model of `semantic`")
    given.add_argument("--text", metavar="SENTENCE", help="with a model of `namrank`")
    sub.add_argument("--captions", metavar="FILE", help="find --image's captions among these")
    sub.add_argument("--sheet", metavar="FILE.png", help="write a contact sheet of the hits")
    top_k(sub, "hits", 10)
    run_settings(sub)

    sub = command(
        "add-classes",
        "give a zero-shot model new classes, with no training",
        "--model runs/z/models/text --describe okapi 'a giraffe with striped legs' --out more",
    )
    sub.add_argument("--model", metavar="DIR", required=True, help="a saved model's folder")
    given = sub.add_mutually_exclusive_group(required=True)
    given.add_argument("--attributes", metavar="FILE", help="a row for each new class")
    given.add_argument(
        "--describe", metavar=("NAME", "TEXT"), nargs=2, action="append", help="a new class"
    )
    sub.add_argument("--out", metavar="DIR", required=True, help="a new folder for the new model")

    sub = command(
        "export", "write a model as ONNX", "--model runs/a/models/muldip --out muldip.onnx"
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", required=True, help=_MODEL_HELP)
    sub.add_argument(
        "--out", metavar="FILE.onnx", type=Path, required=True, help="the file to write"
    )
    return parser
