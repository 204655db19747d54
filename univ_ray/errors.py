"""The errors that the command line shows as a message, without a traceback."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or settings. The message gives the file, the cause and the remedy."""


class StageError(RuntimeError):
    """A stage failed after the inputs were accepted."""


class OutOfTime(StageError):
    """The plan's deadline has passed."""


def some(names: Iterable[object], limit: int = 5) -> str:
    """Quote the first few names for a message, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def count_of(number: int, noun: str) -> str:
    """Write a number and its noun: `1 class`, `2,000 classes`."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Suggest the closest known name for a mistyped one, or else list the choices."""
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {some(choices, 20)}."


def cause_of(error: BaseException) -> str:
    """Say what went wrong, without the remote traceback that Ray puts into an error's text."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[-1] if "Traceback (most" in text or "ray::" in text else text


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Recognise the error by its text: Ray wraps it, and cuBLAS and cuDNN raise plain ones."""
    return bool(re.search(r"(CUDA|HIP)( error:)? out of memory|CU\w+_ALLOC_FAILED", str(error)))


def check_format(found: object, supported: int, file: object) -> None:
    if found not in range(1, supported + 1):
        raise InputError(
            f"{file}: its format version is {found}, and this univ-ray reads up to {supported}. "
            "If a newer univ-ray wrote it, upgrade."
        )
