"""Finding a data set's classes in a hierarchy that was not made for it."""

from collections.abc import Sequence

from univ_ray.data.hierarchy import Hierarchy, read_groups, read_hierarchy
from univ_ray.data.named import locate
from univ_ray.errors import InputError
from univ_ray.settings import PathText, Section


class TaxonomySettings(Section):
    is_a: PathText | None = None
    names: PathText | None = None
    class_nodes: PathText | None = None
    under: str | None = None


def read_taxonomy(files: TaxonomySettings, classes: Sequence[str]) -> Hierarchy:
    """Read the hierarchy that the settings name. `classes` tell which way its edges run."""
    if not files.is_a:
        raise InputError("This method needs a hierarchy. Set hierarchy.is_a.")
    return read_hierarchy(locate(files.is_a), locate(files.names) if files.names else None, classes)


def placed(
    hierarchy: Hierarchy, files: TaxonomySettings, classes: Sequence[str], whole: bool = True
) -> list[list[str]]:
    """Find each class's node in the table; else all that its name fits, which may be none."""
    under = files.under
    found = hierarchy.below(under).kinds_of(classes) if under else hierarchy.matches(classes)
    if not files.class_nodes:
        return found
    titles = {"node", "wnid", "synset"}
    given = read_groups(locate(files.class_nodes), classes, titles, whole)
    nodes = iter(hierarchy.nodes_of([node for node in given if node]))
    return [[next(nodes)] if node else own for node, own in zip(given, found, strict=True)]
