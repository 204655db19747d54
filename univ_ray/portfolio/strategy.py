"""What to try next: the most promising step that the time allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from univ_ray.models.names import is_saved_model
from univ_ray.models.spec import split_size
from univ_ray.portfolio.candidates import (
    Candidate,
    FineTuning,
    Member,
    Step,
    is_fine_tuned,
    is_frozen,
    list_models,
    list_streamed,
)
from univ_ray.portfolio.ladder import RESIZABLE_FAMILY, Rung, find_rung
from univ_ray.portfolio.state import FitState
from univ_ray.portfolio.streaming import StreamingPlanner
from univ_ray.portfolio.teaching import TeachingPlanner
from univ_ray.runtime.stages import Stage
from univ_ray.training.clustering import default_group_count

_MIN_IMAGES = 256  # to which a sample is cut; fewer are not worth a fine-tuning
_MIN_IMAGES_SEEN = 1500  # over all epochs, for a fine-tuning that no source asks for
_WORK_OF_TRAINING = 3.75  # on one image, in forward passes through the trained blocks
# Shares of the time left that a step may take:
_FINE_TUNING_SHARE = 0.8  # A training that is cut short gives nothing.
_EXTRA_EPOCHS_SHARE = 0.55  # More than the fewest epochs gain little.
_CHEAP_SHARE = 0.1  # A frozen candidate that takes less comes before any fine-tuning.
_BRIEF_SHARE = 0.02  # of the whole budget. A teacher may take such a step beyond its share.
_INTERPOLATION_STEP = 0.2
_FLAT_GAIN = 2  # A line search stops where a step changes the gain by less.
_INPUT_GROWTH = 2**0.5  # of the input's side, which doubles the work
_LARGEST_INPUT = 448
_YEAR = 3e7  # seconds


class Strategy:
    """Proposes steps. `prepare` runs a cheap stage whose result a proposal depends on."""

    def __init__(self, state: FitState, prepare: Callable[[Stage], object]) -> None:
        self.state = state
        self.builder = state.builder
        self.leaderboard = state.leaderboard
        self.estimate = state.estimate_step
        self.prepare = prepare
        self.streaming = StreamingPlanner(state, prepare)
        self.teaching = TeachingPlanner(state)

    def first_step(self) -> Step:
        """List the untried candidates that are scored however small the budget is."""
        models = self.state.settings.models or self.state.journal.models[:1]
        members = [*map(Member, models), *self.state.journal.students]
        return self._untried([(member,) for member in members])

    def next_step(self, seconds: float) -> Step:
        """Return the first untried step that fits into the time, or an empty one.

        If the best model misses the limit, it gets a share of the time, and its students the rest.
        """
        if not self.state.needs_student:
            return self._first_that_fits(self._propose, seconds)
        total = self.state.budget.total
        for_teacher = seconds - (1 - self.state.teacher_share) * total
        for_teacher = max(for_teacher, min(seconds, _BRIEF_SHARE * total))
        step = self._first_that_fits(self._propose, for_teacher)
        return step or self._first_that_fits(self.teaching.propose, seconds)

    def _first_that_fits(self, propose: Callable[[float], Iterator[Step]], seconds: float) -> Step:
        for step in map(self._untried, propose(seconds)):
            if step and self.estimate(step) <= seconds:
                return step
        return []

    @property
    def has_more_to_try(self) -> bool:
        """Whether any step is left, however long it would take."""
        if self.state.needs_student and any(map(self._untried, self.teaching.propose(_YEAR))):
            return True
        if self.is_solved:
            return False
        (baseline,) = self.leaderboard.baseline
        search = self.builder.split_point_search(baseline.model)
        if self.state.data.suits_fine_tuning and self.state.prefers_cache and not search.done:
            return True
        return any(map(self._untried, self._propose(_YEAR)))

    @property
    def is_solved(self) -> bool:
        return self.leaderboard.is_solved and not self.state.data.has_sources

    def _untried(self, step: Step) -> Step:
        untried = [c for c in dict.fromkeys(step) if c not in self.leaderboard.results]
        if self.builder.stores_layers:
            return untried
        return [c for c in untried if not any(member.layers for member in c)]

    def _propose(self, seconds: float) -> Iterator[Step]:
        """Yield the steps, in the order of their usual gain for a second of work."""
        state = self.state
        usable = {rung.name for rung in state.rungs}
        for model in state.journal.models:
            if model in usable:
                yield [(Member(model),)]
        streams = self.streaming.applies(seconds)
        fine_tunings = self._stream if streams else self._use_cache
        # A source was given to be trained on; and with many labels, training gains the most.
        if state.data.has_sources or (streams and self.streaming.is_promising(seconds)):
            cheap = [self._heads()] if state.data.has_sources else self._frozen_steps()
            for step in map(self._untried, cheap):
                if step and self.estimate(step) < _CHEAP_SHARE * seconds:
                    yield step
            if not self.is_solved:
                yield from fine_tunings(seconds)
        yield from self._frozen_steps()
        if self.is_solved:
            return
        yield from fine_tunings(seconds)
        if tuned := self.leaderboard.best_fine_tuned:
            yield self._fuse_with_frozen(tuned)
            if streams and list_streamed([tuned]):
                yield from self.streaming.further(tuned[0], seconds, self._fine_tuning_helps)
            elif self._fine_tuning_helps and not streams:
                yield from self._more_images(tuned[0], seconds)
                yield from self._more_epochs(tuned[0])
                yield from self._branches(tuned[0])

    def _frozen_steps(self) -> Iterator[Step]:
        yield self._heads()
        if not self.is_solved:
            yield from self._more_models()
            yield from self._larger_inputs()
            yield from self._mirrors()

    def _fuse_with_frozen(self, tuned: Candidate) -> Step:
        layers = self.builder.stores_layers
        frozen = (replace(member, layers=layers) for member in self.leaderboard.best_frozen)
        if list_streamed([tuned]):
            tuned = (replace(tuned[0], layers=layers),)
        return [(*frozen, *tuned)]

    def _heads(self) -> Step:
        """Propose each model with all its layers, alone and fused; of a family, the strongest."""
        models = self.state.settings.models or [r.name for r in self._best_rungs().values()]
        members = [Member(model, layers=self.builder.stores_layers) for model in models]
        return [*((member,) for member in members), tuple(members)] if members else []

    def _best_rungs(self) -> dict[str, Rung]:
        """Return the strongest default model that has been tried of each family."""
        tried = list_models(self.leaderboard.plain)
        return {rung.family: rung for rung in self.state.rungs if rung.name in tried}

    def _more_models(self) -> Iterator[Step]:
        """Propose stronger default models: the highest tier first, and in it a lagging family."""
        best = self._best_rungs()

        def lead(rung: Rung) -> float:
            return best[rung.family].multiply_adds if rung.family in best else 0

        stronger = (rung for rung in self.state.rungs if rung.multiply_adds > lead(rung))
        for rung in sorted(stronger, key=lambda r: (-r.tier, lead(r), -r.multiply_adds)):
            yield [(Member(rung.name),)]

    def _larger_inputs(self) -> Iterator[Step]:
        """Propose the best frozen candidate with one model at twice the pixels, while it helps."""
        best = self.leaderboard.best_frozen
        in_use = {*list_models([best]), *list_models(self.leaderboard.plain)}
        tried = list_models(filter(is_frozen, self.leaderboard.results))
        for member in best:
            if (larger := self._at_next_size(member.model)) and larger not in {*tried, *in_use}:
                yield [_swap(best, member, Member(larger, layers=True))]

    def _mirrors(self) -> Iterator[Step]:
        """Propose the best frozen candidate with one more model mirrored, while that helps."""
        best = self.leaderboard.best_frozen
        mirrored = {m for candidate in self.leaderboard.results for m in candidate if m.mirror}
        if not mirrored or mirrored.intersection(best):
            for member in best:
                if (changed := replace(member, layers=True, mirror=True)) not in mirrored:
                    yield [_swap(best, member, changed)]

    def _at_next_size(self, model: str) -> str | None:
        """Name the model at its next input size: up to its own, or for DINOv2 the images'."""
        name, size = split_size(model)
        if is_saved_model(model):
            return None
        if self.state.rungs:  # Below a model's own size, the ladder has its steps.
            rung = find_rung(model)
            if not (rung and rung.family == RESIZABLE_FAMILY):
                return None
            size = self.builder.pretrained(model).view.size
            unit, limit = 14, min(_LARGEST_INPUT, self.state.data.image_side)
            larger = round(size * _INPUT_GROWTH / unit) * unit
            return f"{name}@{larger}" if size >= 224 and larger <= 1.1 * limit else None
        if not size or size >= (native := self.builder.pretrained(name).view.size):
            return None
        unit = math.gcd(size, native)  # a multiple of its patch or its stride
        larger = max(size + unit, round(size * _INPUT_GROWTH / unit) * unit)
        return f"{name}@{native if larger * 1.2 > native else larger}"

    def _stream(self, seconds: float) -> Iterator[Step]:
        """Propose the long fine-tuning from pixels, and then what is made of it at little cost."""
        if not self.streaming.tried:
            yield from self.streaming.first(seconds)
        elif tuned := self.leaderboard.best_fine_tuned:
            yield self._fuse_with_frozen(tuned)
            yield from self._other_interpolations(tuned[0])

    def _use_cache(self, seconds: float) -> Iterator[Step]:
        """Propose a fine-tuning from cached activations, and then other interpolation weights."""
        if tuned := self.leaderboard.best_fine_tuned:
            yield from self._other_interpolations(tuned[0])
        elif self.state.data.suits_fine_tuning:
            yield from self._first_fine_tuning(seconds)

    def _first_fine_tuning(self, seconds: float) -> Iterator[Step]:
        """Propose the fine-tunings that fit, the largest first: fewer epochs, then fewer images."""
        top, data = self.builder.settings.top, self.state.data
        (baseline,) = self.leaderboard.baseline
        least_seen = 0
        if not data.has_sources:
            least_seen = min(_MIN_IMAGES_SEEN, data.source_images * (top.epochs or 4))
        work = _WORK_OF_TRAINING * top.share * self.builder.count_multiply_adds((baseline,))
        if self.state.budget.estimate_extraction(work, least_seen) > _FINE_TUNING_SHARE * seconds:
            return
        self.prepare(self.builder.split_point_search(baseline.model))
        if (most := self.builder.max_training_images(baseline.model)) < 2:
            return
        epochs = [top.epochs] if top.epochs else range(top.epochs_for(most), 0, -1)
        sizes = [(most, count) for count in epochs]
        while (fewer := sizes[-1][0] * 7 // 8) >= _MIN_IMAGES:
            sizes.append((fewer, epochs[-1]))
        sizes[1:] = [(images, count) for images, count in sizes[1:] if images * count >= least_seen]
        for images, count in sizes:
            tuning = FineTuning(images, count, top.learning_rate)
            step: Step = [(Member(baseline.model, (tuning,), top.mix),)]
            share = _FINE_TUNING_SHARE if count == sizes[-1][1] else _EXTRA_EPOCHS_SHARE
            if self.estimate(step) <= share * seconds:
                yield step

    def _other_interpolations(self, best: Member) -> Iterator[Step]:
        """Line-search the interpolation weight; lower it if a target regresses."""
        leaderboard = self.leaderboard
        lead = leaderboard.lead((best,))

        def shift(steps: int) -> Candidate:
            return (replace(best, mix=round(best.mix + steps * _INTERPOLATION_STEP, 2)),)

        if lead.regressions:
            for steps in range(1, math.ceil(best.mix / _INTERPOLATION_STEP - 1e-6)):
                yield [shift(-steps)]
            return
        for direction in (1, -1):
            behind = shift(-direction)
            is_tried = behind in leaderboard.results
            is_flat = is_tried and leaderboard.lead(behind).gain > lead.gain - _FLAT_GAIN
            if 0 < shift(direction)[0].mix <= 1 and not is_flat:
                yield [shift(direction)]

    def _more_images(self, best: Member, seconds: float) -> Iterator[Step]:
        """Fine-tune on all the images, or else on at least twice as many as so far."""
        images = most = self.builder.max_training_images(best.model)
        so_far = max(tuning.images for tuning in self._fine_tunings)
        while images > so_far and (images >= 2 * so_far or images == most):
            step: Step = [(replace(best, tops=(replace(best.tops[0], images=images),)),)]
            if self.estimate(step) <= _FINE_TUNING_SHARE * seconds:
                yield step
            images //= 2

    def _more_epochs(self, best: Member) -> Iterator[Step]:
        """Double the epochs for as long as that helps, unless the user has set them."""
        top = best.tops[0]
        is_longest = top.epochs == max(tuning.epochs for tuning in self._fine_tunings)
        if is_longest and not self.builder.settings.top.epochs:
            yield [(replace(best, tops=(replace(top, epochs=2 * top.epochs),)),)]

    def _branches(self, best: Member) -> Iterator[Step]:
        """Add a fine-tuning on clusters of classes and, as its control, one with a second seed."""
        is_tried = any(tuning.clusters or tuning.replica for tuning in self._fine_tunings)
        if (classes := self.state.data.clusterable_classes) and not is_tried:
            top = best.tops[0]
            coarse = replace(top, clusters=default_group_count(classes))
            control = replace(top, replica=1)
            yield [(replace(best, tops=(top, other)),) for other in (coarse, control)]

    @property
    def _fine_tuning_helps(self) -> bool:
        """Whether it has made a winner or, with a source, gained anything at all."""
        leaderboard = self.leaderboard
        if not (tuned := leaderboard.best_fine_tuned):
            return False
        has_won = is_fine_tuned(leaderboard.single) or not is_frozen(leaderboard.best)
        return has_won or (self.state.data.has_sources and leaderboard.lead(tuned).gain > 0)

    @property
    def _fine_tunings(self) -> list[FineTuning]:
        return [tuning for (member,) in self.leaderboard.fine_tuned for tuning in member.tops]


def _swap(candidate: Candidate, old: Member, new: Member) -> Candidate:
    return tuple(new if member == old else member for member in candidate)
