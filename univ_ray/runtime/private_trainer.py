"""Ray Train's trainer on a private Ray, without two helper processes that it would not use."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from univ_ray.runtime.backend import NoDatasets


class PrivateTrainer(TorchTrainer):
    """Each of them takes three seconds to import Ray Train, and the workers wait for them.

    One hands out `datasets`, which we do not pass. The other frees the booking of a controller
    that was killed, through a dashboard that a private Ray lacks.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        unused = DatasetsCallback | PlacementGroupCleanerCallback
        return [NoDatasets(), *(one for one in callbacks if not isinstance(one, unused))]
