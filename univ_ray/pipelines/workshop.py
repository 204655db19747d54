"""What the methods are made from: the source's problems, and networks trained on them."""

from __future__ import annotations

from dataclasses import replace

from univ_ray.data.images import View
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.errors import InputError
from univ_ray.networks.names import is_saved_model
from univ_ray.networks.spec import ModelSpec, NetworkSpec, default_view
from univ_ray.problems import groupings
from univ_ray.problems.groupings import Problem
from univ_ray.problems.hierarchy import read_groups, read_hierarchy, read_nodes
from univ_ray.runtime.features import Features
from univ_ray.runtime.imports import Import
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.problems import ClusteredProblem, GivenProblem, ProblemStage
from univ_ray.runtime.train import Recipe, Train
from univ_ray.settings import MuldipSettings
from univ_ray.storage import Location, digest

# Steps that suit a network trained from scratch would undo a pretrained one.
_PRETRAINED_RATE = 0.1


class Workshop:
    """It only describes stages. Equal descriptions have equal keys, and are trained once."""

    def __init__(self, settings: MuldipSettings, source: Samples, store: Location) -> None:
        self.settings = settings
        tables = _label_tables(settings, source.classes)
        clusters = settings.clusters or groupings.default_group_count(len(source.classes))
        groupings.check_cluster_count(clusters, len(source.classes))

        self.pretrained = _pretrained(settings, store)
        self.spec = self._spec()
        view = self.spec.view
        # Crops are drawn from the whole resized image; where there is room for them, it is large.
        stored = View(view.resize, view.resize, view.interpolation, view.squash)
        codec = Codec(stored, jpeg=view.resize > 96)
        name = short_names([settings.source])[0]
        self.source = Ingest(store, name, source, codec, settings.split_seed)

        self.problems: dict[str, ProblemStage] = {
            name: GivenProblem(store, name, table) for name, table in tables.items()
        }
        if "clustering" in (settings.groupings or ["clustering"]):
            features = Features(self.network("original"), self.source, settings.precision, "train")
            self.problems["clustering"] = ClusteredProblem(features, clusters, settings.seed)

    def network(self, problem: str, replica: int = 0) -> Train:
        label = f"{problem} {replica + 1}" if replica else problem
        rate = _PRETRAINED_RATE if self.pretrained else 1.0
        recipe = Recipe(self.spec, self.settings.train, self._seed(label), rate)
        hold = self.settings.resources.hold_gb
        return Train(label, self.source, self.problems[problem], recipe, self.pretrained, hold)

    def refocused(self, networks: list[Train]) -> list[Train]:
        """FSFT of each. Narrowed, their necks together are as wide as one network's."""
        fsft, stages = self.settings.fsft, []
        for index, first in enumerate(networks):
            share = (index, len(networks)) if fsft.narrow else (0, 1)
            label = f"{first.label} FSFT" + (f" 1/{share[1]}" if share[1] > 1 else "")
            epochs = fsft.epochs or -(-first.recipe.settings.epochs // 2)
            recipe = replace(
                first.recipe,
                settings=first.recipe.settings.model_copy(update={"epochs": epochs}),
                seed=self._seed(f"{first.label} FSFT"),
                backbone_rate=fsft.alpha,
                share=share,
            )
            stages.append(Train(label, self.source, first.problem, recipe, first, first.hold_gb))
        return stages

    def _seed(self, label: str) -> int:
        """From the label, so that adding a network leaves the others' seeds, and stages, alone."""
        return int(digest([self.settings.seed, label]), 16) % 2**31

    def _spec(self) -> NetworkSpec:
        size, backbone = self.settings.image_size, self.settings.train.backbone
        if self.pretrained:
            spec = self.pretrained.spec
            if size in (None, spec.view.size):
                return spec
            spec = spec.model_copy(update={"view": default_view(size or 0)})
        elif backbone == "small":
            return NetworkSpec(backbone=backbone, view=default_view(size or 32))
        else:
            from univ_ray.networks.backbones import qualified_name

            spec = NetworkSpec(backbone=qualified_name(backbone), view=default_view(size or 224))
            if spec.backbone.startswith("transformers/"):
                raise InputError(f"{backbone} can only be fine-tuned. Set train.pretrained=true.")

        from univ_ray.networks.network import Network

        # Building it refuses a size that it cannot take, before Ray starts.
        network = Network(spec)
        if self.pretrained:
            network.load_weights(self.pretrained.folder)
        return spec


def _pretrained(settings: MuldipSettings, store: Location) -> Import | None:
    name = settings.train.backbone
    if not settings.train.pretrained:
        return None
    if is_saved_model(name) and len(ModelSpec.read(Location.of(name)).networks) > 1:
        raise InputError(f"{name}: it fuses several networks. Start from a model that has one.")
    return Import(store, name)


def _label_tables(settings: MuldipSettings, classes: tuple[str, ...]) -> dict[str, Problem]:
    """The original labels, and the groupings asked for; by default, all that the files allow."""
    files, asked = settings.hierarchy, settings.groupings
    if (files.nodes or files.names or files.level) and not files.is_a:
        raise InputError("hierarchy.nodes, .names and .level need hierarchy.is_a. Set it.")
    if files.groups and files.nodes:
        raise InputError("hierarchy.groups and hierarchy.nodes both define categories. Keep one.")
    possible = {"categorical": files.groups or files.nodes, "hierarchical": files.is_a}
    for name, needed in (("categorical", "groups"), ("hierarchical", "is_a")):
        if asked and name in asked and not possible[name]:
            raise InputError(f"The {name} grouping needs hierarchy.{needed}. Set it.")
    wanted = {name for name, file in possible.items() if file and (not asked or name in asked)}

    tables = {"original": Problem.from_keys(classes)}
    if files.groups and "categorical" in wanted:
        tables["categorical"] = Problem.from_keys(read_groups(locate(files.groups), classes))
    if files.is_a and wanted - tables.keys():
        names = locate(files.names) if files.names else None
        hierarchy = read_hierarchy(locate(files.is_a), names, classes)
        if files.nodes and "categorical" in wanted:
            nodes = read_nodes(locate(files.nodes), hierarchy)
            tables["categorical"] = groupings.by_nodes(classes, hierarchy, nodes)
        if "hierarchical" in wanted:
            tables["hierarchical"] = groupings.by_level(classes, hierarchy, files.level)
    for name, table in tables.items():
        if len(table.groups) < 2:
            raise InputError(
                f"{possible[name]}: the {name} grouping puts every class in {table.groups[0]!r}, "
                "which leaves nothing to learn. Choose finer groups, or a deeper hierarchy.level."
            )
    return tables
