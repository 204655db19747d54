"""The source data set, which all seeds share: its shards, its groupings and the network's spec."""

from functools import cached_property

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.hierarchy import read_groups, read_names
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples, merge_samples
from univ_ray.data.shards import Codec
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import stage_store
from univ_ray.models.names import NamedNetwork, is_saved_model
from univ_ray.models.spec import SMALL_WIDTH, ModelSpec, NetworkSpec, default_view
from univ_ray.models.stages import Import
from univ_ray.muldip.settings import MuldipSettings
from univ_ray.storage import Location
from univ_ray.training import groupings
from univ_ray.training.clustering import check_cluster_count, default_group_count
from univ_ray.training.problems import Problem

_NEEDED = {"categorical": "groups", "superordinate": "super_groups", "hierarchical": "is_a"}


class Source:
    def __init__(self, settings: MuldipSettings, catalogue: Catalogue) -> None:
        self.settings = settings
        self.catalogue = catalogue
        self.store = stage_store(settings)
        samples = catalogue.source(settings.source, settings.split_seed, settings.targets)
        self.classes = samples.classes
        self.tables = catalogue.once(groupings.from_files, settings.hierarchy, self.classes)
        self.clusters = settings.clusters or default_group_count(len(self.classes))
        check_cluster_count(self.clusters, len(self.classes))
        self.pretrained = self._pretrained(samples)
        self.spec, width = self._network(samples)
        self.width = settings.train.width or width
        self.data = self._ingest(short_names([settings.source])[0], samples)

    @cached_property
    def class_names(self) -> list[str]:
        """The classes' names as a person would say them, where the classes are ids."""
        file = self.settings.hierarchy.names
        known = self.catalogue.once(read_names, locate(file)) if file else {}
        return [known.get(name, name).split(",")[0].replace("_", " ") for name in self.classes]

    @cached_property
    def extra(self) -> Ingest:
        path = self.settings.extra
        if not path:
            raise InputError("Adding classes needs a second data set. Set extra=PATH.")
        samples = self.catalogue.source(path, self.settings.split_seed, self.settings.targets)
        return self._ingest(short_names([path])[0], samples)

    @cached_property
    def enlarged(self) -> Ingest:
        """The source and the second data set together."""
        samples = merge_samples(self.data.samples, self.extra.samples)
        return self._ingest(f"{self.data.label} + {self.extra.label}", samples)

    def grouping(self, name: str) -> Problem:
        """Give a grouping that the user's files define."""
        if name not in self.tables:
            raise InputError(f"The {name} grouping needs hierarchy.{_NEEDED[name]}. Set it.")
        return self.tables[name]

    def with_extra_groups(self) -> Problem:
        """Label `enlarged` with the source's own classes, and groups of the added ones."""
        file = self.settings.hierarchy.extra_groups
        added = sorted(set(self.extra.samples.classes) - set(self.classes))
        if not file:
            raise InputError("Adding generic classes needs hierarchy.extra_groups. Set it.")
        groups = dict(zip(added, read_groups(locate(file), added), strict=True))
        classes = self.enlarged.samples.classes
        return Problem.from_keys([f"{groups[c]} (added)" if c in groups else c for c in classes])

    def ingests(self) -> list[Ingest]:
        return [self.data, self.extra, self.enlarged] if self.settings.extra else [self.data]

    def _ingest(self, name: str, samples: Samples) -> Ingest:
        codec = Codec.for_training(self.spec.view, samples)
        return Ingest(self.store, name, samples, codec, self.settings.split_seed)

    def _pretrained(self, samples: Samples) -> Import | None:
        name = self.settings.train.backbone
        if not self.settings.train.pretrained:
            return None
        if is_saved_model(name):
            first, *others = ModelSpec.of_networks(Location.of(name)).networks
            if others or first.members:
                raise InputError(f"{name}: it is a fusion. Start from a model of one network.")
        return Import(self.store, NamedNetwork(name, images=samples))

    def _network(self, samples: Samples) -> tuple[NetworkSpec, int]:
        """Return the network's spec, and its usual width."""
        size = self.settings.image_size
        backbone = self.settings.train.backbone
        if self.pretrained:
            spec = self.pretrained.spec
            if size not in (None, spec.view.size):
                spec = spec.model_copy(update={"view": _view(size or 0, samples)})
        elif backbone == "small":
            return NetworkSpec(backbone=backbone, view=_view(size or 32, samples)), SMALL_WIDTH
        else:
            from univ_ray.models.backbones import qualified_name

            spec = NetworkSpec(backbone=qualified_name(backbone), view=_view(size or 224, samples))
            if spec.backbone.startswith("transformers/"):
                raise InputError(f"{backbone} can only be fine-tuned. Set train.pretrained=true.")

        from univ_ray.models.network import Network

        # Building it refuses a size that it cannot take, before Ray starts.
        network = Network(spec)
        if self.pretrained and spec != self.pretrained.spec:
            given, needed = Network(self.pretrained.spec).state_dict(), network.state_dict()
            if any(given[name].shape != weight.shape for name, weight in needed.items()):
                raise InputError(
                    f"image_size={size}: the weights of {backbone} are for another size. Leave "
                    f"image_size out; for a timm model, write train.backbone=NAME@{size}."
                )
        return spec, network.default_width


def _view(size: int, source: Samples) -> View:
    """Return the whole image's view, unless the store's networks have learnt from another."""
    earlier = source.earlier.trained_view(source.table, size) if source.earlier else None
    return View(**earlier) if earlier else default_view(size)
