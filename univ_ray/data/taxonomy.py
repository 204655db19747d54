"""Finding a data set's classes in a hierarchy that was not made for it."""

from collections.abc import Sequence

from univ_ray.data.hierarchy import Hierarchy, read_groups, read_hierarchy
from univ_ray.data.named import locate
from univ_ray.errors import InputError
from univ_ray.settings import PathText, Section


class TaxonomySettings(Section):
    is_a: PathText | None = None
    """An is-a graph: see [hierarchies](data.md#hierarchies)."""
    names: PathText | None = None
    """Names for the graph's nodes."""
    class_nodes: PathText | None = None
    """Rows of `class,node`."""
    under: str | None = None
    """Without `class_nodes`: look for the classes' names below this node only."""


def read_taxonomy(files: TaxonomySettings, classes: Sequence[str]) -> Hierarchy:
    """Read the hierarchy that the settings name. `classes` tell which way its edges run."""
    if not files.is_a:
        raise InputError("This method needs a hierarchy. Set hierarchy.is_a.")
    return read_hierarchy(locate(files.is_a), locate(files.names) if files.names else None, classes)


def find_class_nodes(
    hierarchy: Hierarchy, files: TaxonomySettings, classes: Sequence[str], whole: bool = True
) -> list[list[str]]:
    """List the possible nodes of each class: the one in `class_nodes`, or those of its name."""
    under = files.under
    matches = hierarchy.below(under).kinds_of(classes) if under else hierarchy.matches(classes)
    if not files.class_nodes:
        return matches
    titles = {"node", "wnid", "synset"}
    given = read_groups(locate(files.class_nodes), classes, titles, whole)
    nodes = iter(hierarchy.nodes_of([node for node in given if node]))
    return [
        [next(nodes)] if node else by_name for node, by_name in zip(given, matches, strict=True)
    ]
