"""Choosing the small networks, and their input sizes, that meet a limit on latency or size."""

from collections.abc import Iterator
from dataclasses import dataclass

from univ_ray.errors import InputError
from univ_ray.evaluation.latency import Cost
from univ_ray.jobs.execution import Executor
from univ_ray.models.spec import split_size
from univ_ray.portfolio.candidates import Member, Student
from univ_ray.portfolio.hardware import measure_rate
from univ_ray.portfolio.opening import Opener
from univ_ray.portfolio.state import FitState

_MOST_STUDENTS = 3
_OPTIMISM = (
    1.3  # of the first guess at a network's speed. A guess that is too hopeful is corrected.
)
_INT8_SPEED_UP, _INT8_SIZE = 3, 0.26
_CONVOLUTION_SIZES = (64, 96, 128, 160, 192, 224)
_PATCH_SIZES = (98, 112, 140, 168, 224)  # At 70 pixels, DINOv2 trailed MobileNetV3 by far.


@dataclass(frozen=True)
class SmallNetwork:
    name: str
    sizes: tuple[int, ...]  # of its input, rising
    multiply_adds: float  # at 224 pixels
    megabytes: float
    # On these convolutional networks int8 was no faster, and failed its check.
    tries_int8: bool = False


DEFAULT_STUDENTS = [  # from the cheapest up
    SmallNetwork("timm/mobilenetv3_small_100.lamb_in1k", _CONVOLUTION_SIZES, 0.06e9, 6),
    SmallNetwork("timm/mobilenetv3_large_100.ra_in1k", _CONVOLUTION_SIZES, 0.22e9, 16),
    SmallNetwork("timm/efficientnet_b0.ra_in1k", _CONVOLUTION_SIZES, 0.39e9, 16),
    SmallNetwork("facebook/dinov2-small", _PATCH_SIZES, 6.1e9, 88, tries_int8=True),
    SmallNetwork("facebook/dinov2-base", _PATCH_SIZES, 23.2e9, 346, tries_int8=True),
]


class StudentChooser:
    """Exports and times the candidates for a student. It trains nothing."""

    def __init__(self, state: FitState, executor: Executor, opener: Opener) -> None:
        self.state = state
        self.settings = state.settings
        self.executor = executor
        self.opener = opener
        self.costs: dict[Member, Cost] = {}

    def choose(self) -> list[Member]:
        """List the strongest networks that meet the limit, or refuse it."""
        chosen = list(self._fit_given() if self.settings.students else self._fit_defaults())
        if chosen:
            return chosen
        if not self.costs:
            raise InputError(
                "None of the default students could be downloaded. Check the network, or name a "
                "small model that is on this machine with students=."
            )
        member = min(self.costs, key=lambda m: self.settings.exceeds_limit_by(self.costs[m]))
        cost = self.costs[member]
        remedy = "Raise the limit, or name a smaller network with students=."
        if self.settings.max_ms and cost.ms > self.settings.max_ms:
            remedy += " If your images will be smaller, set image_size=[WIDTH,HEIGHT]."
        raise InputError(
            f"No model meets the limit of {self.settings.limit}. The least is {cost}, with "
            f"{member.model}, for {self.state.describe_timing(cost)}. {remedy}"
        )

    def _fit_given(self) -> Iterator[Member]:
        for model in self.settings.students:
            tried = (self._try(model, int8) for int8 in (False, True))
            if member := next(filter(None, tried), None):
                yield member

    def _fit_defaults(self) -> Iterator[Member]:
        """Time the cheapest first, so that a limit which nothing meets is refused at once."""
        cheapest, *others = DEFAULT_STUDENTS
        if not self._try_default(f"{cheapest.name}@{cheapest.sizes[0]}", False) and self.costs:
            return
        count = 0
        for network in [*reversed(others), cheapest]:
            is_needed = count < (_MOST_STUDENTS if network != cheapest else 2)
            if is_needed and (member := self._at_largest_size(network, network == cheapest)):
                count += 1
                yield member

    def _at_largest_size(self, network: SmallNetwork, must_try: bool) -> Member | None:
        """Guess the size that fits, and go down from there by what is measured."""
        max_ms, max_mb = self.settings.max_ms or float("inf"), self.settings.max_mb or float("inf")
        ms = 1000 * network.multiply_adds / (_OPTIMISM * measure_rate("cpu", "fp32"))
        mb = network.megabytes
        if int8 := network.tries_int8 and (_OPTIMISM**2 * ms > max_ms or mb > max_mb):
            ms, mb = ms / _INT8_SPEED_UP, mb * _INT8_SIZE
        sizes = [size for size in network.sizes if ms * (size / 224) ** 2 <= max_ms]
        sizes = sizes or list(network.sizes[:must_try])
        while sizes and mb <= max_mb:
            *sizes, size = sizes
            model = f"{network.name}@{size}"
            if member := self._try_default(model, int8):
                return member
            if not (cost := self.costs.get(self._member(model, int8))):
                return None
            sizes = [s for s in sizes if cost.ms * (s / size) ** 2 <= max_ms] or sizes[:must_try]
            mb = cost.mb
        return None

    def _try_default(self, model: str, int8: bool) -> Member | None:
        try:
            return self._try(model, int8)
        except InputError as error:
            self.executor.note(f"{split_size(model)[0]} is passed over. {error}")
            return None

    def _try(self, model: str, int8: bool) -> Member | None:
        """Return the network as a student, if it passes int8's check and meets the limit."""
        member, state = self._member(model, int8), self.state
        if not self.opener.obtain([(member,)]):
            return None
        timing = state.builder.timing(member)
        state.budget.run(self.executor, [timing])
        if timing.int8 and not timing.int8.result.accepted:
            self.executor.note(f"{model}: {timing.int8.result.verdict}")
            return None
        if member not in self.costs:
            self.executor.note(f"{member}: {timing.result}")
        self.costs[member] = timing.result
        return member if self.settings.allows(timing.result) else None

    def _member(self, model: str, int8: bool) -> Member:
        return Member(model, layers=self.state.builder.stores_layers, student=Student(int8))
