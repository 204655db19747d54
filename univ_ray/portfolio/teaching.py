"""Planning what a student learns from the best model, within the time that is left."""

import math
from collections.abc import Iterator
from dataclasses import replace

from univ_ray.evaluation.head import MOST_ROWS
from univ_ray.evaluation.teaching import FOLDS, MOST_UNLABELLED
from univ_ray.models.features import Features
from univ_ray.portfolio.candidates import Candidate, FineTuning, Member, Step, Student, is_student
from univ_ray.portfolio.state import FitState
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.training import fine_tuning

_TAUGHT_STUDENTS = 2
_MIN_UNLABELLED = 20
_ANSWERS_SHARE = 0.6  # of the time, that the teacher may take for the head's unlabelled images
_FEATURES_SHARE = 0.3  # that it may take for those of a network's training
_TRAINING_SHARE = 0.9  # of what the rest of its step leaves
_PASSES_OF_TRAINING = 3.5  # that take as long as one training step
_MIN_IMAGES, _MIN_IMAGES_SEEN = 200, 3000  # The latter are over all epochs.
# The default rate is for residual networks. Depthwise convolutions need smaller steps.
_CONVOLUTIONAL_RATE_FACTOR = 0.5


class TeachingPlanner:
    """Proposes a student's head on the teacher's answers, and then the training of its network."""

    def __init__(self, state: FitState) -> None:
        self.state = state
        self.data = state.data
        self.builder = state.builder
        self.leaderboard = state.leaderboard

    def propose(self, seconds: float) -> Iterator[Step]:
        if not self._untaught:
            return
        teacher, unlabelled = self._choose_teacher(seconds)
        if unlabelled:
            for member in self._untaught[:_TAUGHT_STUDENTS]:
                yield [(_taught(member, teacher, unlabelled),)]
        models = {member.model for member in self._untaught}
        tried = (c for c in self.leaderboard.results if is_student(c) and c[0].model in models)
        (best,) = self.leaderboard.choose_within_limit(tried)
        student = replace(_taught(best, teacher, unlabelled), tops=(), mix=0)
        if training := self._plan_training(student, teacher, seconds):
            yield [(replace(student, tops=(training,), mix=1),)]

    @property
    def _untaught(self) -> list[Member]:
        """The students that have learnt from the labels alone, the best first."""
        members = [m for m in self.state.journal.students if (m,) in self.leaderboard.results]
        return sorted(members, key=lambda member: -self.leaderboard.lead((member,)).gain)

    def _choose_teacher(self, seconds: float) -> tuple[Candidate, int]:
        """Return the teacher, and the unlabelled images on which it has time to answer.

        Where time is short, a cheaper model that is not clearly worse answers on more of them.
        """
        leaderboard, best = self.leaderboard, self.leaderboard.best
        others = (c for c in leaderboard.results if not is_student(c))
        tied = [c for c in others if not leaderboard.lead(best, c).is_clear]
        wanted = min(self.data.unlabelled_images, MOST_UNLABELLED) if self._suits_answers else 0
        for (member,) in filter(is_student, reversed(leaderboard.results)):
            student = member.student
            if student and student.teacher in tied:
                more = self._count_affordable(student.teacher, _ANSWERS_SHARE * seconds)
                if min(wanted, student.unlabelled + more) < 2 * student.unlabelled:
                    return student.teacher, student.unlabelled

        def count(teacher: Candidate) -> int:
            return min(wanted, self._count_affordable(teacher, _ANSWERS_SHARE * seconds))

        teacher = max(
            tied, key=lambda c: (count(c) >= 0.7 * wanted, leaderboard.lead(c, best).gain)
        )
        return teacher, count(teacher) if count(teacher) >= _MIN_UNLABELLED else 0

    @property
    def _suits_answers(self) -> bool:
        """Whether some target has few labels. With many, only the network's training gains."""
        sizes = map(self.builder.count_labels, self.data.targets)
        return self.state.settings.probe.is_stacked and any(FOLDS < n <= MOST_ROWS for n in sizes)

    def _count_affordable(self, teacher: Candidate, seconds: float) -> int:
        work = self.builder.count_multiply_adds(teacher)
        return int(seconds / self.state.budget.estimate_extraction(work, 1))

    def _plan_training(
        self, student: Member, teacher: Candidate, seconds: float
    ) -> FineTuning | None:
        """Plan the one training on the teacher's features, or a longer one if it lacked time."""
        state, data = self.state, self.data
        assert student.student
        unlabelled = student.student.unlabelled
        affordable = self._count_affordable(teacher, _FEATURES_SHARE * seconds)
        if unlabelled + affordable >= min(data.unlabelled_images, 2 * unlabelled):
            unlabelled = min(data.unlabelled_images, unlabelled + affordable)
        # Labelled images that it trains on cannot be scored, so they serve only if they are many.
        can_check = all("val" in target.splits() for target in data.targets.values())
        labelled = data.training_images if can_check and data.training_images > unlabelled else 0
        if (images := labelled + unlabelled) < _MIN_IMAGES:
            return None
        spec = self.builder.pretrained(student.model).spec
        batch_size = state.choose_batch_size(images)
        is_convolutional = fine_tuning.has_batch_norm(spec)
        depth = fine_tuning.default_depth(spec, images)
        rate = fine_tuning.default_rate(spec, depth, batch_size)
        training = FineTuning(
            labelled,
            fine_tuning.default_epochs(images),
            rate * (_CONVOLUTIONAL_RATE_FACTOR if is_convolutional else 1),
            depth=depth,
            batch_size=batch_size,
            seconds=1,
            teacher=teacher,
            unlabelled=unlabelled if unlabelled > 1 else 0,
        )
        rest = state.estimate_step([(replace(student, tops=(training,), mix=1),)])
        allowed = _TRAINING_SHARE * (seconds - rest)
        whole = state.budget.estimate_training(self.builder.training(student.model, training))
        planned = images * training.epochs
        whole = max(whole, _PASSES_OF_TRAINING * planned * self._measure_extraction(student))
        seen = planned * min(1, allowed / whole)
        if seen < max(min(_MIN_IMAGES_SEEN, planned), 3 * self._most_images_seen):
            return None
        asking = state.budget.estimate_extraction(
            self.builder.count_multiply_adds(teacher), planned
        )
        limit = math.floor(allowed)
        return replace(training, seconds=limit, asks_teacher=whole + asking < allowed)

    def _measure_extraction(self, student: Member) -> float:
        """Return an image's seconds. Depthwise convolutions are slow for their multiply-adds."""
        (untaught,) = (member for member in self._untaught if member.model == student.model)
        stages = in_dependency_order(self.builder.stages([(untaught,)]))
        ran = [stage for stage in stages if isinstance(stage, Features) and not stage.is_view]
        images = sum(len(stage.data.samples) for stage in ran)
        return sum(stage.result.busy_seconds for stage in ran) / images / self.state.hardware.units

    @property
    def _most_images_seen(self) -> float:
        members = (member for (member,) in filter(is_student, self.leaderboard.results))
        stages = (self.builder.training(m.model, top) for m in members for top in m.tops)
        return max((s.images * (s.epochs_run if s.done else s.epochs) for s in stages), default=0)


def _taught(member: Member, teacher: Candidate, unlabelled: int) -> Member:
    assert member.student
    student = Student(member.student.int8, teacher if unlabelled else (), unlabelled)
    return replace(member, student=student)
