"""What to try next: the most promising step that the time allows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from univ_ray.fit.builder import FEWEST_TO_CLUSTER, Builder
from univ_ray.fit.candidates import Candidate, Member, Tuning, is_tuned
from univ_ray.fit.standing import Standing
from univ_ray.models.names import is_saved_model
from univ_ray.models.spec import sized
from univ_ray.runtime.search import Range
from univ_ray.training.clustering import default_group_count

Step = list[Candidate]  # They are made side by side.

_FIRST_IMAGES = 32_768  # so that a large source gives a first result soon
_FEWEST_IMAGES = 256  # that are worth a trainer's start
_TUNING_SHARE = 0.8  # of the time left: a tuning that is cut short gives nothing
_AMPLE_SHARE = 0.55  # for more than the fewest epochs, which gain little
_CHEAP_SHARE = 0.05
_MIX_STEP = 0.2
_FLAT_GAIN = 2
_GROWTH = 2**0.5  # of the input's side, which doubles the work


@dataclass
class Strategy:
    builder: Builder
    models: Sequence[str]
    standing: Standing
    seconds: Callable[[Step], float]  # an estimate

    @property
    def downloads(self) -> Step:
        return [(Member(model),) for model in self.models]

    def next_step(self, left: float) -> Step:
        """Give the first new step that fits into `left` seconds, if there is one."""
        for step in self._ideas(left):
            new = [candidate for candidate in step if candidate not in self.standing.ratings]
            if new and self.seconds(new) <= left:
                return new
        return []

    def _ideas(self, left: float) -> Iterator[Step]:
        """Yield the steps, in the order of their usual gain for a second of work."""
        tuned = self.standing.best_tuned
        if not tuned and self.seconds([self._fusion()]) < _CHEAP_SHARE * left:
            yield [self._fusion()]
        yield from self._other_mixes(tuned[0]) if tuned else self._first_tuning(left)
        yield [self._fusion()]
        largest = self._read_outs()[-1]
        if tuned:
            yield from self._more_images(tuned[0], left)
        if larger := self._larger(largest.model):
            yield [self._fusion(replace(largest, model=larger, mirror=False))]
        if tuned:
            yield from self._longer(tuned[0])
        yield [self._fusion(replace(largest, mirror=True))]
        if tuned:
            yield from self._branches(tuned[0])

    def _first_tuning(self, left: float) -> Iterator[Step]:
        top = self.builder.settings.top
        if (most := min(self.builder.most_images, _FIRST_IMAGES)) < 2:
            return
        epochs = [top.epochs] if top.epochs else range(top.epochs_for(most), 0, -1)
        sizes = [(most, count) for count in epochs]
        while (fewer := sizes[-1][0] * 7 // 8) >= _FEWEST_IMAGES:
            sizes.append((fewer, epochs[-1]))
        for images, count in sizes:
            tuning = Tuning(images, count, top.learning_rate)
            step: Step = [(Member(self.models[0], (tuning,), top.mix),)]
            if (
                self.seconds(step)
                <= (_TUNING_SHARE if count == epochs[-1] else _AMPLE_SHARE) * left
            ):
                yield step

    def _other_mixes(self, best: Member) -> Iterator[Step]:
        """Walk from the best mixing weight until it is flat; if one harms, to the download."""
        ratings = self.standing.ratings

        def moved(steps: int) -> Candidate:
            return (replace(best, mix=round(best.mix + steps * _MIX_STEP, 2)),)

        if ratings[best,].harmed:
            lower = (moved(-steps) for steps in range(1, math.ceil(best.mix / _MIX_STEP - 1e-6)))
            yield from ([candidate] for candidate in lower)
            return
        for way in (1, -1):
            behind = ratings.get(moved(-way))
            is_flat = behind and behind.gain > ratings[best,].gain - _FLAT_GAIN
            if 0 < moved(way)[0].mix <= 1 and not is_flat:
                yield [moved(way)]

    def _more_images(self, best: Member, left: float) -> Iterator[Step]:
        """Tune on all the images, or else on the most that is at least twice as many as so far."""
        images = self.builder.most_images
        so_far = max(tuning.images for tuning in self._tunings)
        while images > so_far and (images >= 2 * so_far or images == self.builder.most_images):
            step: Step = [(replace(best, tops=(replace(best.tops[0], images=images),)),)]
            if self.seconds(step) <= _TUNING_SHARE * left:
                yield step
            images //= 2

    def _longer(self, best: Member) -> Iterator[Step]:
        """Double the epochs, for as long as that helps."""
        top = best.tops[0]
        is_longest = top.epochs == max(tuning.epochs for tuning in self._tunings)
        if (
            is_longest
            and self.standing.ratings[best,].gain > 0
            and not self.builder.settings.top.epochs
        ):
            yield [(replace(best, tops=(replace(top, epochs=2 * top.epochs),)),)]

    def _branches(self, best: Member) -> Iterator[Step]:
        """Add a top on coarser classes and, as a control of equal cost, one on the same classes."""
        if self.most_classes and not any(t.clusters or t.replica for t in self._tunings):
            top = best.tops[0]
            coarse = replace(top, clusters=default_group_count(self.most_classes))
            yield [
                (replace(best, tops=(top, other)),) for other in (coarse, replace(top, replica=1))
            ]

    def _fusion(self, new: Member | None = None) -> Candidate:
        """Fuse every read-out so far and the best tuned network. `new` adds or replaces one."""
        members = {one.model: one for one in (*self._read_outs(), *filter(None, [new]))}
        return (*members.values(), *(self.standing.best_tuned or ()))

    def _read_outs(self) -> list[Member]:
        """List each model's latest read-out: the others', then the reference's by size."""
        given = (Member(model, layers=True) for model in [*self.models[1:], self.models[0]])
        tried = (one for candidate in self.standing.ratings for one in candidate if one.layers)
        return list({one.model: one for one in (*given, *tried)}.values())

    def _larger(self, model: str) -> str | None:
        """Name the model at its next size, up to the one that it was made for."""
        bare, size = sized(model)
        if not size or is_saved_model(model) or size >= self._own_size:
            return None
        unit = math.gcd(size, self._own_size)  # a multiple of its patch or its stride
        larger = max(size + unit, round(size * _GROWTH / unit) * unit)
        return f"{bare}@{self._own_size if larger * 1.2 > self._own_size else larger}"

    @cached_property
    def _own_size(self) -> int:
        return self.builder.download(sized(self.models[0])[0]).view.size

    @property
    def _tunings(self) -> list[Tuning]:
        return [top for one in filter(is_tuned, self.standing.ratings) for top in one[0].tops]

    @property
    def most_classes(self) -> int:
        """The most classes of a source that can be clustered, or zero."""
        sources = self.builder.data.sources.values()
        counts = [len(source.classes) for source in sources if source.task == "single-label"]
        return max((count for count in counts if count >= FEWEST_TO_CLUSTER), default=0)

    def search_space(self) -> dict[str, Range]:
        rate = self.builder.settings.top.learning_rate
        space = {"learning_rate": Range((rate / 5, rate * 5), "log")}
        space["mix"] = Range((0.1, 1.0), "linear")
        if classes := self.most_classes:
            counts = dict.fromkeys([0, *(max(2, classes // each) for each in (10, 5, 2))])
            space["clusters"] = Range(tuple(counts), "choice")
        return space


def drawn(best: Member, values: Mapping[str, float]) -> Candidate:
    """Give the candidate that a trial of the search stands for."""
    top = replace(best.tops[0], learning_rate=values["learning_rate"])
    coarse = [replace(top, clusters=int(values["clusters"]))] if values.get("clusters") else []
    return (replace(best, tops=(top, *coarse), mix=values["mix"]),)
