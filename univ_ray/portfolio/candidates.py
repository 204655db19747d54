"""What `fit` can try, as plain values. The journal stores them, under these field names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from univ_ray.terminal import duration
from univ_ray.training.settings import Depth

_DEPTH_NAMES = {"top": "top blocks", "lora": "LoRA", "all": "whole network"}


@dataclass(frozen=True)
class FineTuning:
    """One training of a model. With a `depth` it streams pixels, and else cached activations."""

    images: int  # labelled ones, of all sources together
    epochs: int
    learning_rate: float
    clusters: int = 0  # into which each source's classes are merged; 0 keeps its own labels
    replica: int = 0  # tells apart trainings that differ only in their seed
    depth: Depth | None = None
    batch_size: int | None = None
    flip: bool = False
    seconds: int | None = None  # into which its epochs must fit, or else they are fewer
    grouping: str = ""  # of the classes, from the `hierarchy` files, in place of their own labels
    # A student learns its teacher's features, of the targets' `images` and of unlabelled ones.
    teacher: Candidate = ()
    unlabelled: int = 0
    asks_teacher: bool = False  # whether the teacher runs on each augmented image too

    def __str__(self) -> str:
        epochs = "1 epoch" if self.epochs == 1 else f"{self.epochs} epochs"
        if self.seconds:
            epochs = f"up to {epochs} in {duration(self.seconds)}"
        details = [
            f"{self.images + self.unlabelled:,} images",
            epochs,
            f"rate {self.learning_rate:.2g}",
        ]
        if self.flip:
            details.append("with flips")
        return ", ".join(details)

    @property
    def problem(self) -> str:
        """What it learns, in words."""
        if self.teacher:
            return "on the teacher's features"
        if self.clusters:
            return f"on {self.clusters} clusters"
        if self.grouping:
            return f"on the {self.grouping} grouping"
        return f"with seed {self.replica + 1}" if self.replica else "on the given labels"


@dataclass(frozen=True)
class Student:
    """Marks a network that was chosen to meet a limit, and says what its head learns from."""

    int8: bool = False
    teacher: Candidate = ()
    unlabelled: int = 0  # images, on which the teacher answers


@dataclass(frozen=True)
class Member:
    """One network: a pretrained model, either frozen or interpolated with fine-tuned copies."""

    model: str
    tops: tuple[FineTuning, ...] = ()
    mix: float = 0  # the interpolation weight of the fine-tuned copies' mean
    layers: bool = False  # whether it gives multi-layer features
    mirror: bool = False  # whether those are averaged with the mirrored image's
    student: Student | None = None

    def __str__(self) -> str:
        words = [self._describe_network()]
        if self.student and self.student.int8:
            words.append("in int8")
        if self.student and self.student.teacher:
            words.append(f"taught on {self.student.unlabelled:,} unlabelled images")
        return ", ".join(words)

    def _describe_network(self) -> str:
        if not self.tops:
            words = [self.model]
            if self.layers:
                words.append("every layer")
            if self.mirror:
                words.append("mirrored too")
            return ", ".join(words)
        first, *others = self.tops
        if first.depth:
            how = f"{self.model}, fine-tuned {first.problem} ({_DEPTH_NAMES[first.depth]}, {first})"
        else:
            more = (f" and {top.problem}" if top.clusters else " twice" for top in others)
            how = f"{self.model}, top blocks fine-tuned{''.join(more)} ({first})"
        how = how if self.mix == 1 else f"{how}, interpolated at {self.mix:.2g}"
        return f"{how}, every layer" if self.layers else how


# Networks whose features are concatenated, with weights for their layers chosen on each target.
Candidate = tuple[Member, ...]
Step = list[Candidate]  # They are made side by side.


def is_student(candidate: Candidate) -> bool:
    return candidate[0].student is not None


def find_teacher(candidate: Candidate) -> Candidate:
    """Return the candidate from which a student's head or network has learnt, if any."""
    member = candidate[0]
    if member.student and member.student.teacher:
        return member.student.teacher
    return member.tops[0].teacher if member.tops else ()


def is_fine_tuned(candidate: Candidate) -> bool:
    """Say whether it is one model with other weights, and so has that model's cost and width."""
    first, *others = candidate
    return bool(first.tops) and not (others or first.layers or first.student)


def is_frozen(candidate: Candidate) -> bool:
    return not any(member.tops or member.student for member in candidate)


def is_plain(candidate: Candidate) -> bool:
    """Say whether it is one pretrained model, as it is."""
    return candidate == (Member(candidate[0].model),)


def list_streamed(candidates: Iterable[Candidate]) -> list[FineTuning]:
    """List the fine-tunings that stream pixels."""
    members = (member for candidate in candidates for member in candidate)
    return list(dict.fromkeys(top for member in members for top in member.tops if top.depth))


def is_control(candidate: Candidate) -> bool:
    """Say whether it has further seeds in place of other source problems."""
    return any(tuning.replica for member in candidate for tuning in member.tops)


def list_models(candidates: Iterable[Candidate]) -> list[str]:
    return list(dict.fromkeys(member.model for candidate in candidates for member in candidate))


def describe(candidate: Candidate) -> str:
    return " + ".join(map(str, candidate))
