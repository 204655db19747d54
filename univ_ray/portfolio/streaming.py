"""Planning the fine-tunings that stream pixels: their depth, their length and their branches."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from univ_ray.portfolio.candidates import FineTuning, Member, Step, list_streamed
from univ_ray.portfolio.state import FitState
from univ_ray.runtime.stages import Stage
from univ_ray.training import fine_tuning
from univ_ray.training.clustering import default_group_count
from univ_ray.training.settings import Depth

_PROMISING_EPOCHS = 2  # With time for so many, fine-tuning comes before costly frozen candidates.
_MIN_IMAGES_SEEN = 3000  # over all epochs
_MAX_SOURCE_EPOCHS = 3  # A longer training on a source transfers no better.
_TIME_SHARE = 0.95  # of what the rest of its step leaves. The remainder is for fusing the result.
_AMPLE = 2  # With this many times its estimate, a training needs no limit of its own.
_MAX_BRANCH_SHARE = 0.7  # of the time, that all branches may take at their full length


class StreamingPlanner:
    """Proposes fine-tunings of the baseline. `prepare` runs a cheap stage that one depends on."""

    def __init__(self, state: FitState, prepare: Callable[[Stage], object]) -> None:
        self.state = state
        self.builder = state.builder
        self.settings = state.settings.finetune
        self.prepare = prepare

    @property
    def model(self) -> str:
        return self.state.leaderboard.baseline[0].model

    def applies(self, seconds: float) -> bool:
        """Whether to stream the pixels. A small set on CPUs may train from cached activations."""
        state = self.state
        if not state.data.suits_fine_tuning or state.prefers_cache:
            return False
        return not state.may_cache or bool(self.tried) or self.is_promising(seconds)

    def is_promising(self, seconds: float) -> bool:
        epoch = self._estimate_epoch(self._default(self._usual_depth))
        return (1 + _PROMISING_EPOCHS) * epoch <= seconds  # One is for the features and the rest.

    @property
    def tried(self) -> list[FineTuning]:
        return list_streamed(self.state.leaderboard.fine_tuned)

    def first(self, seconds: float) -> Iterator[Step]:
        """Propose the long run: with its branches if there are GPUs to spare for them."""
        tuning = self.with_values(self._choose_depth(seconds), self.state.journal.searched or {})
        if self.has_spare_gpus(tuning, seconds):
            yield [*self._alone(tuning), *self._with_branches(tuning)]
        elif fitted := self._fit_to_time(tuning, seconds):
            yield self._alone(fitted)

    def further(self, best: Member, seconds: float, has_helped: bool) -> Iterator[Step]:
        """Propose a longer run if the last one lacked time, and else the branches."""
        tuning = best.tops[0]
        longest = max(self.tried, key=self._count_images_seen)
        whole = replace(tuning, images=self.state.data.source_images, seconds=None)
        if 2 * self._count_images_seen(longest) <= whole.images * whole.epochs:
            affordable = whole.images * seconds / self._estimate_epoch(whole)
            longer = self._fit_to_time(whole, seconds)
            if longer and affordable >= 3 * self._count_images_seen(longest):
                yield self._alone(longer)
        elif has_helped:
            yield self._with_branches(tuning)

    def has_spare_gpus(self, tuning: FineTuning, seconds: float) -> bool:
        """Whether all the branches can train side by side, and each for all of its epochs."""
        hardware, branches = self.state.hardware, self._with_branches(tuning)
        trainings = len({member for candidate in branches for member in candidate})
        if not (hardware.gpu and branches and hardware.units >= trainings):
            return False
        return self.state.estimate_step(branches) <= _MAX_BRANCH_SHARE * seconds

    def member(self, tuning: FineTuning) -> Member:
        """Return its network. One that learns a source keeps some of its pretrained weights."""
        mix = self.state.settings.top.mix if self.state.data.has_sources else 1.0
        return Member(self.model, (tuning,), mix)

    def with_values(self, tuning: FineTuning, values: Mapping[str, Any]) -> FineTuning:
        """Apply a trial's values. Its rate is a multiple of the default for the depth and batch."""
        changed = self._default(values.get("depth", tuning.depth), tuning.batch_size)
        rate = float(f"{changed.learning_rate * values.get('rate_factor', 1):.2g}")
        flip = values.get("flip", changed.flip)
        return replace(tuning, depth=changed.depth, learning_rate=rate, flip=flip)

    def can_train_top(self) -> bool:
        search = self.builder.split_point_search(self.model, self.settings.share)
        self.prepare(search)
        return search.preview() is not None

    def _alone(self, tuning: FineTuning) -> Step:
        """List its network as it is, and with the features of every layer."""
        member = self.member(tuning)
        layered = replace(member, layers=self.builder.stores_layers)
        return list(dict.fromkeys([(member,), (layered,)]))

    def _estimate_epoch(self, tuning: FineTuning) -> float:
        stage = self.builder.training(self.model, replace(tuning, epochs=1, seconds=None))
        return self.state.budget.estimate_training(stage)

    def _count_images_seen(self, tuning: FineTuning) -> float:
        stage = self.builder.training(self.model, tuning)
        return tuning.images * (stage.epochs_run if stage.done else tuning.epochs)

    @property
    def _usual_depth(self) -> Depth:
        spec = self.builder.pretrained(self.model).spec
        return self.settings.depth or fine_tuning.default_depth(spec, self.state.data.source_images)

    def _choose_depth(self, seconds: float) -> FineTuning:
        """Take the usual depth. With too little time for it, the top blocks see more images."""
        usual = self._default(self._usual_depth)
        if self.settings.depth or 1.5 * self._estimate_epoch(usual) <= seconds:
            return usual
        return self._default("top") if self.can_train_top() else usual

    def _default(self, depth: Depth, batch_size: int | None = None) -> FineTuning:
        """Describe a fine-tuning on all the images, with what the user has set or the defaults."""
        settings, data = self.settings, self.state.data
        images, spec = data.source_images, self.builder.pretrained(self.model).spec
        batch_size = batch_size or self.state.choose_batch_size(images)
        epochs = fine_tuning.default_epochs(images)
        if data.has_sources:
            epochs = min(epochs, max(_MAX_SOURCE_EPOCHS, math.ceil(_MIN_IMAGES_SEEN / images)))
        rate = settings.learning_rate or fine_tuning.default_rate(spec, depth, batch_size)
        return FineTuning(
            images,
            settings.epochs or epochs,
            rate,
            depth=depth,
            batch_size=batch_size,
            flip=bool(settings.flip),
        )

    def _fit_to_time(self, tuning: FineTuning, seconds: float) -> FineTuning | None:
        """Limit its time. Of a source that it could never get through, read only a sample."""
        state = self.state
        epoch = self._estimate_epoch(tuning)
        least_seen = min(_MIN_IMAGES_SEEN, tuning.images * tuning.epochs)
        if tuning.images * seconds / epoch < least_seen:
            return None
        if state.data.has_sources and 2 * seconds < epoch:
            tuning = replace(tuning, images=int(tuning.images * 2 * seconds / epoch))
            epoch = 2 * seconds
        rest = state.estimate_step(self._alone(replace(tuning, seconds=1)))
        allowed = _TIME_SHARE * (seconds - rest)
        if tuning.images * allowed / epoch < least_seen:
            return None
        # One that was tried was cut short by the deadline. Its own limit makes this another stage.
        if _AMPLE * epoch * tuning.epochs <= allowed and tuning not in self.tried:
            return tuning
        return replace(tuning, seconds=int(allowed))

    def _with_branches(self, tuning: FineTuning) -> Step:
        """List its fusion with the other source problems, and the control: as many seeds."""
        branches = [replace(tuning, grouping=name) for name in self.state.data.groupings]
        if classes := self.state.data.clusterable_classes:
            searched = (self.state.journal.searched or {}).get("clusters")
            branches.append(replace(tuning, clusters=searched or default_group_count(classes)))
        seeds = [replace(tuning, replica=1 + index) for index in range(len(branches))]
        fusions = ([tuning, *others] for others in (branches, seeds) if others)
        return [tuple(map(self.member, tunings)) for tunings in fusions]
