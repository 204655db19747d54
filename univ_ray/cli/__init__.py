"""The `univ-ray` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, get_type_hints

from univ_ray.cli.commands import COMMANDS, GROUPS
from univ_ray.cli.flags import CommandParser, split_settings
from univ_ray.errors import InputError, StageError, suggest
from univ_ray.runtime.cancellation import interrupt_on_sigterm
from univ_ray.versions import __version__

if TYPE_CHECKING:
    from univ_ray.jobs.run import Job

_JOBS = [name for name, command in COMMANDS.items() if command.is_job]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if argv is None:  # Collecting torch's million objects would take two seconds at the exit.
        atexit.register(gc.freeze)
        gc.set_threshold(50_000)
    args = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    if threading.current_thread() is threading.main_thread():
        # `ray job stop`, Kubernetes and spot machines send it.
        signal.signal(signal.SIGTERM, interrupt_on_sigterm)
    try:
        _run(**vars(args))
    except (InputError, StageError) as error:
        print(f"univ-ray: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("univ-ray: interrupted. Finished work is kept.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # a full disk, or a store out of reach
        print(f"univ-ray: {error}. Finished work is kept.", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, or exit with status 2."""
    words, overrides = split_settings(argv)
    parser = build_parser()
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] not in COMMANDS and not words[0].startswith("-"):
        parser.error(f"there is no command {words[0]!r}. {suggest(words[0], COMMANDS)}")
    args, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(_explain_unknown(args.command, unknown[0]))
    if "settings" in args:
        args.settings = [*args.settings, *overrides]
    elif overrides:
        parser.error(f"{args.command} takes no settings, and was given {overrides[0]}")
    return args


def _explain_unknown(command: str, word: str) -> str:
    """Refuse a word that the command does not take, and suggest the nearest flag or setting."""
    from univ_ray.cli.manual import settings_of
    from univ_ray.config import nearest_settings, setting_names

    remedy = f"See `univ-ray {command} --help`."
    if word.startswith("--"):
        kind = settings_of(command)
        spellings = {name: f"{name}=VALUE" for name in (setting_names(kind) if kind else ())}
        flags = (name for flag in COMMANDS[command].flags for name in flag.names)
        spellings |= {flag.removeprefix("--"): flag for flag in flags if flag.startswith("--")}
        if nearest := nearest_settings(word.removeprefix("--").partition("=")[0], spellings):
            remedy = f"Did you mean {' or '.join(spellings[name] for name in nearest)}?"
    return f"{command} does not take {word}. {remedy}"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univ-ray",
        usage="univ-ray COMMAND [ARGUMENT ...] [KEY=VALUE ...]",
        description=_list_commands(),
        epilog="`univ-ray COMMAND --help` gives its flags, its settings and an example.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(
        prog="univ-ray",
        dest="command",
        required=True,
        metavar="COMMAND",
        help=argparse.SUPPRESS,  # argparse cannot group them, so the description lists them.
        parser_class=CommandParser,
    )
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            list_settings=partial(_list_settings, name),
            description=f"{command.about[0].upper()}{command.about[1:]}.",
            epilog=f"example:\n  univ-ray {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for flag in command.flags:
            flag.add_to(subparser)
    return parser


def _list_commands() -> str:
    lines = ["Image classifiers and representations, from a laptop to a Ray cluster."]
    width = max(map(len, COMMANDS))
    for heading, commands in GROUPS.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:<{width}} {command.about}" for name, command in commands.items()]
    return "\n".join(lines)


def _list_settings(command: str) -> str:
    from univ_ray.cli.manual import format_help

    return format_help(command)


def job_named(name: str) -> Job:
    """Import the job that a command runs."""
    from univ_ray.jobs.run import Job

    if name not in _JOBS:
        raise InputError(f"There is no job {name!r}. {suggest(name, _JOBS)}")
    return Job(name, _function(name))


def _function(command: str) -> Callable[..., Any]:
    return resolve_name(f"univ_ray.{COMMANDS[command].function}")


def _run(command: str, **flags: Any) -> None:
    from univ_ray.config import gather, validate_settings

    if "config" in flags:
        _run_configured(command, **flags)
        return
    function = _function(command)
    if "settings" in flags:
        kind = get_type_hints(function)["settings"]
        as_flags = {name: flags.pop(name) for name in flags.keys() & kind.model_fields}
        flags["settings"] = validate_settings(kind, gather(None, as_flags, flags["settings"]))
    function(**flags)


def _run_configured(
    command: str, config: Path | None, dry_run: bool, settings: list[str], **flags: Any
) -> None:
    """Run a job, or `tune`, which is handed the jobs that it can search."""
    from univ_ray.config import gather

    if paths := flags.pop("paths", None):
        flags["targets"] = [*paths, *(flags["targets"] or ())]
    values = gather(config, flags, settings)
    if COMMANDS[command].demo and not config and not values.keys() & {"source", "targets"}:
        print("No data was given, so this is the demo.", file=sys.stderr)
        values = gather(COMMANDS[command].demo, flags, settings)
    if command == "tune":
        jobs = {job.name: job for job in map(job_named, _JOBS) if job.plans_ahead}
        _function(command)(values, jobs, dry_run)
    else:
        run_job(command, values, dry_run, f"{config}: " if config else "")


def run_job(name: str, values: Mapping[str, Any], dry_run: bool = False, origin: str = "") -> Any:
    """Validate a job's settings, run it, and return its results. Errors start with `origin`."""
    from univ_ray.config import validate_settings

    job = job_named(name)
    return (job.preview if dry_run else job.run)(validate_settings(job.settings, values, origin))
