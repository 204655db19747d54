"""The `univ-ray` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from univ_ray import __version__
from univ_ray.errors import InputError, StageError

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")
_FLAGS = ("source", "targets", "models", "reference", "out")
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


def main(argv: Sequence[str] | None = None) -> int:
    words, overrides = _split_settings(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    args = parser.parse_args(words)
    if "settings" in args:
        args.settings += overrides
    elif overrides:
        parser.error(f"{args.command} takes no settings, and was given {overrides[0]}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    try:
        args.run(args)
    except InputError as error:
        print(f"univ-ray: {error}", file=sys.stderr)
        return 2
    except StageError as error:
        print(f"univ-ray: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("univ-ray: interrupted. Finished work is kept.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # a full disk, or a store out of reach
        print(f"univ-ray: {error}. Finished work is kept.", file=sys.stderr)
        return 1
    return 0


def _split_settings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Set KEY=VALUE apart, wherever it stands; argparse would take it for one more --target."""
    words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        takes_one = previous.startswith("--") and "=" not in previous and previous != "--dry-run"
        is_value = takes_one or os.path.exists(word)  # noqa: PTH110
        (overrides if _SETTING.match(word) and not is_value else words).append(word)
    return words, overrides


def _values(args: argparse.Namespace) -> dict[str, Any]:
    """The settings as given; a flag's destination is its setting's name."""
    from univ_ray.config import gather
    from univ_ray.settings import DEMO_CONFIG

    flags = {name: getattr(args, name, None) for name in _FLAGS}
    values = gather(args.config, flags, args.settings)
    if args.command == "muldip" and not args.config and not values.keys() & {"source", "targets"}:
        print("No data was given, so this is the demo.", file=sys.stderr)
        return gather(DEMO_CONFIG, flags, args.settings)
    return values


def _job(args: argparse.Namespace) -> None:
    from univ_ray.config import validated
    from univ_ray.settings import JOBS

    settings = validated(JOBS[args.command], _values(args), f"{args.config}: " * bool(args.config))

    from univ_ray.pipelines.jobs import preview_job, run_job

    (preview_job if args.dry_run else run_job)(args.command, settings)


def _tune(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.tune import tune

    tune(_values(args), args.dry_run)


def _score(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.score import score

    score(args.table, args.reference, args.maximum)


def _inspect(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.inspect import inspect

    inspect(args.path, args.json, args.sheet)


def _embed(args: argparse.Namespace) -> None:
    from univ_ray.config import load_settings
    from univ_ray.pipelines.embed import embed
    from univ_ray.settings import RunSettings

    embed(args.model, args.path, args.out, load_settings(RunSettings, overrides=args.settings))


def _predict(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.predict import predict

    predict(args.model, args.path, args.target, args.top_k)


def _add_classes(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.add_classes import add_classes

    add_classes(args.model, args.attributes, args.describe or [], args.out)


def _export(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.export import export

    export(args.model, args.out)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univ-ray", description="Train, fuse and score frozen image representations."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], None], about: str, example: str, name: str = ""
    ) -> argparse.ArgumentParser:
        name = name or run.__name__.removeprefix("_").replace("_", "-")
        sub = commands.add_parser(
            name,
            help=about,
            description=f"{about[0].upper()}{about[1:]}.",
            epilog=f"example:\n  univ-ray {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        return sub

    def job(name: str, flags: str, about: str, example: str) -> None:
        sub = command(_tune if name == "tune" else _job, about, example, name)
        for flag in (*flags.split(), "--config", "--out", "--dry-run"):
            sub.add_argument(flag, **_JOB_FLAGS[flag])
        sub.add_argument(
            "settings", metavar="KEY=VALUE", nargs="*", default=[], help=_SETTINGS_HELP
        )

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
        "tune",
        "--source --model --target",
        "search any job's settings on validation data, and test the best",
        "--config configs/demo.yaml --out runs/d 'search.over=[lambda,alpha]' search.trials=8",
    )

    sub = command(
        _score, "print universality scores for a table of results", "results.csv --reference resnet"
    )
    sub.add_argument("table", metavar="TABLE.csv", help="a row per method, or a scores.csv")
    sub.add_argument(
        "--reference", metavar="NAME", default="reference", help="the method to compare with"
    )
    sub.add_argument(
        "--maximum", type=_positive(float), help="the best possible score (default: 100)"
    )

    sub = command(_inspect, "count and check a data set's images", "birds --sheet birds.png")
    sub.add_argument("path", metavar="PATH", help="a data set in any layout")
    sub.add_argument("--json", action="store_true", help="print everything, as JSON")
    sub.add_argument("--sheet", metavar="FILE.png", type=Path, help="write a contact sheet")

    sub = command(
        _embed,
        "write the features of images",
        "--model runs/a/models/muldip photos --out f.parquet",
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", required=True, help=_MODEL_HELP)
    sub.add_argument("path", metavar="PATH", help="images, with or without labels")
    sub.add_argument(
        "--out", metavar="FILE.parquet", type=Path, required=True, help="the file to write"
    )
    sub.add_argument(
        "settings",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="max_unreadable, precision, resources.*",
    )

    sub = command(
        _predict,
        "label images, as CSV",
        "--model runs/a/models/muldip --target birds new/ > labels.csv",
    )
    sub.add_argument("--model", metavar="DIR", required=True, help="a saved model's folder")
    sub.add_argument(
        "--target", metavar="NAME", help="whose classes to use, if it has several probes"
    )
    sub.add_argument(
        "--top-k",
        metavar="K",
        type=_positive(int),
        default=5,
        help="classes per image (default: 5)",
    )
    sub.add_argument("path", metavar="PATH", nargs="+", help="images, or Parquet files of features")

    sub = command(
        _add_classes,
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
        _export, "write a model as ONNX", "--model runs/a/models/muldip --out muldip.onnx"
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", required=True, help=_MODEL_HELP)
    sub.add_argument(
        "--out", metavar="FILE.onnx", type=Path, required=True, help="the file to write"
    )
    return parser
