"""Whether the values of a column, or the parts of paths, can serve as groups such as patients."""

from collections import Counter
from collections.abc import Hashable, Sequence

_MIN_RECURRING_NAMES = 4
_MIN_RECURRING_SHARE = 0.05  # of the rows
_MIN_GROUPS = 10
_MAX_GROUP_SHARE = 1 / 3  # of the rows
_GROUPS_TO_SPLIT = 3  # one each for train, val and test
_MAX_UNSPLIT_SHARE = 0.25  # of the classes
_MIN_DIVIDED_SHARE = 0.25  # of the rows


def could_be_groups(names: Sequence[str], labels: Sequence[Hashable]) -> bool:
    """Return whether the names recur, make many groups, and leave the classes fit to be split.

    Such groups are harmless even where they are needless. A row named "" is a group of its own.
    """
    sizes = Counter(names)
    unnamed = sizes.pop("", 0)
    recurring = [size for size in sizes.values() if size > 1]
    if len(recurring) < _MIN_RECURRING_NAMES or sum(recurring) < _MIN_RECURRING_SHARE * len(names):
        return False
    if len(sizes) + unnamed < _MIN_GROUPS or max(recurring) > _MAX_GROUP_SHARE * len(names):
        return False
    return can_split_classes(names, labels)


def can_split_classes(names: Sequence[str], labels: Sequence[Hashable]) -> bool:
    """Return whether most classes have a group for each of train, val and test.

    A few rare classes may lie in one or two groups: they then go untested, which is better than a
    leak in all the others.
    """
    groups_in_class: Counter[Hashable] = Counter()
    for (label, name), rows in Counter(zip(labels, names, strict=True)).items():
        groups_in_class[label] += 1 if name else rows
    large_enough = [label for label, rows in Counter(labels).items() if rows >= _GROUPS_TO_SPLIT]
    unsplit = sum(groups_in_class[label] < _GROUPS_TO_SPLIT for label in large_enough)
    return unsplit <= _MAX_UNSPLIT_SHARE * len(large_enough)


def divide_classes(names: Sequence[str], labels: Sequence[Hashable]) -> bool:
    """Return whether many rows lie in classes that fall into several sets of equal names."""
    sizes = Counter(pair for pair in zip(labels, names, strict=True) if pair[1])
    recurring = {pair: size for pair, size in sizes.items() if size > 1}
    names_in_class = Counter(label for label, _ in recurring)
    divided = sum(size for (label, _), size in recurring.items() if names_in_class[label] > 1)
    return divided >= _MIN_DIVIDED_SHARE * len(names)
