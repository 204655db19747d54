"""The `univ-ray` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from univ_ray.arguments import build_parser, split_settings
from univ_ray.errors import InputError, StageError

_FLAGS = ("source", "targets", "models", "reference", "out")


def main(argv: Sequence[str] | None = None) -> int:
    words, overrides = split_settings(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    args = parser.parse_args(words)
    if "settings" in args:
        args.settings += overrides
    elif overrides:
        parser.error(f"{args.command} takes no settings, and was given {overrides[0]}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    if threading.current_thread() is threading.main_thread():
        # `ray job stop`, Kubernetes and spot machines send it.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _COMMANDS.get(args.command, _job)(args)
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


def _doctor(args: argparse.Namespace) -> None:
    from univ_ray.config import load_settings
    from univ_ray.pipelines.doctor import doctor
    from univ_ray.settings import DoctorSettings

    doctor(load_settings(DoctorSettings, flags={"out": args.out}, overrides=args.settings))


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


def _describe(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.describe import describe

    describe(args.model, args.path, args.top_k)


def _search(args: argparse.Namespace) -> None:
    from univ_ray.config import load_settings
    from univ_ray.pipelines.search import Query, build_index, find_captions, find_images
    from univ_ray.settings import RunSettings

    query, settings = (
        Query(args.image, args.concept, args.text),
        load_settings(RunSettings, overrides=args.settings),
    )
    if args.captions and args.model and args.image and not (args.index or args.sheet):
        find_captions(args.model, args.captions, args.image, args.top_k)
        return
    builds, asks = bool(args.collection), any(vars(query).values())
    if args.captions or not args.index or not (args.model if builds else asks):
        raise InputError(
            "Give --model, --collection and --index to build an index; --index with --image, "
            "--concept or --text to query it; or --model, --captions and --image."
        )
    if builds:
        build_index(args.model, args.collection, args.index, settings)
    if asks:
        find_images(args.index, query, args.top_k, args.model, args.sheet)


def _add_classes(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.add_classes import add_classes

    add_classes(args.model, args.attributes, args.describe or [], args.out)


def _export(args: argparse.Namespace) -> None:
    from univ_ray.pipelines.export import export

    export(args.model, args.out)


_COMMANDS: dict[str, Callable[[argparse.Namespace], None]] = {
    "tune": _tune,
    "doctor": _doctor,
    "score": _score,
    "inspect": _inspect,
    "embed": _embed,
    "predict": _predict,
    "describe": _describe,
    "search": _search,
    "add-classes": _add_classes,
    "export": _export,
}
