"""The `univ-ray` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from univ_ray import __version__
from univ_ray.errors import InputError, StageError

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")
_MODEL_HELP = "a saved model's folder, or a timm, torchvision or Hugging Face name; A+B fuses them"
_SETTINGS_HELP = "settings, such as train.epochs=5; docs/configuration.md lists them"


def main(argv: Sequence[str] | None = None) -> int:
    words, overrides = _split_settings(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    args = parser.parse_args(words)
    if "settings" in args:
        args.settings += overrides
    elif overrides:
        parser.error(f"{args.command} takes no settings, and was given {overrides[0]}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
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
    return 0


def _split_settings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Set KEY=VALUE apart, wherever it stands; argparse would take it for one more --target."""
    words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        is_value = (previous.startswith("--") and "=" not in previous) or os.path.exists(word)  # noqa: PTH110
        (overrides if _SETTING.match(word) and not is_value else words).append(word)
    return words, overrides


def _muldip(args: argparse.Namespace) -> None:
    from univ_ray.settings import DEMO_CONFIG, MuldipSettings, load_settings

    keys = {override.partition("=")[0] for override in args.settings}
    has_data = args.config or args.source or args.target or keys & {"source", "targets"}
    flags = {"source": args.source, "targets": args.target, "out": args.out}
    config = args.config if has_data else DEMO_CONFIG
    settings = load_settings(MuldipSettings, config, flags, args.settings)
    if not has_data:
        print("No data was given, so this is the demo.", file=sys.stderr)

    from univ_ray.pipelines.muldip import muldip

    muldip(settings)


def _transfer(args: argparse.Namespace) -> None:
    from univ_ray.settings import TransferSettings, load_settings

    flags = {
        "models": args.model,
        "targets": args.target,
        "out": args.out,
        "reference": args.reference,
    }
    settings = load_settings(TransferSettings, args.config, flags, args.settings)

    from univ_ray.pipelines.transfer import transfer

    transfer(settings)


def _score(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.score import score

    score(args.table, args.reference, args.maximum)


def _inspect(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.inspect import inspect

    inspect(args.path, args.json, args.sheet)


def _embed(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.embed import embed
    from univ_ray.settings import RunSettings, load_settings

    embed(args.model, args.path, args.out, load_settings(RunSettings, overrides=args.settings))


def _predict(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.predict import predict

    predict(args.model, args.path, args.target, args.top_k)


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
        run: Callable[[argparse.Namespace], None], about: str, example: str
    ) -> argparse.ArgumentParser:
        name = run.__name__.removeprefix("_")
        sub = commands.add_parser(
            name,
            help=about,
            description=f"{about[0].upper()}{about[1:]}.",
            epilog=f"example:\n  univ-ray {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        return sub

    def job_arguments(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--target", metavar="PATH", nargs="+", action="extend", help="data to score on"
        )
        sub.add_argument(
            "--config", metavar="FILE", type=Path, help="YAML; flags replace its values"
        )
        sub.add_argument(
            "--out", metavar="DIR", help="where results go; stages found there are reused"
        )
        sub.add_argument(
            "settings", metavar="KEY=VALUE", nargs="*", default=[], help=_SETTINGS_HELP
        )

    sub = command(
        _muldip,
        "train a fused representation and measure how it transfers; with no data, run the demo",
        "--source photos --target birds --target shops.csv --out runs/a train.epochs=20",
    )
    sub.add_argument("--source", metavar="PATH", help="labelled images to train on")
    job_arguments(sub)

    sub = command(
        _transfer,
        "score pretrained or saved models on targets",
        "--model timm/resnet18.a1_in1k facebook/dinov2-small --target birds --out runs/b",
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", nargs="+", action="extend", help=_MODEL_HELP)
    sub.add_argument(
        "--reference", metavar="NAME", help="the model to compare with (default: the first)"
    )
    job_arguments(sub)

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
    sub.add_argument("path", metavar="PATH", nargs="+", help="image files or folders")

    sub = command(
        _export, "write a model as ONNX", "--model runs/a/models/muldip --out muldip.onnx"
    )
    sub.add_argument("--model", metavar="NAME_OR_DIR", required=True, help=_MODEL_HELP)
    sub.add_argument(
        "--out", metavar="FILE.onnx", type=Path, required=True, help="the file to write"
    )
    return parser
