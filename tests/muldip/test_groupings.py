import numpy as np
import pytest

from tests.helpers import write
from univ_ray.data.hierarchy import read_groups, read_hierarchy, read_nodes
from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.training.clustering import by_clustering
from univ_ray.training.groupings import by_level, by_nodes
from univ_ray.training.problems import Problem

CLASSES = ["collie", "oak", "pug", "tabby cat"]
TABLE = "class,group\npug,dog\noak,tree\ntabby cat,cat\ncollie,dog\nunused,thing\n"
# `dog` has two parents, and the way through `canine` is the longer.
EDGES = """thing,animal
thing,oak
animal,canine
canine,dog
thing,pet
pet,dog
dog,pug
dog,collie
animal,tabby cat
"""


@pytest.fixture
def file(tmp_path):
    return lambda text, name="file.txt": Location.of(write(tmp_path / name, text))


def names(problem):
    return [problem.groups[group] for group in problem.group_of]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.partition("\n")[2],
        "\ufeffOur groups;\r\n;\r\n" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        "Groups, by hand\n" + TABLE.replace("class,group", " Class , GROUP"),
        TABLE.replace("pug,dog", "Pug , Dog")
        .replace("Dog", "dog")
        .replace("collie,dog", "collie,DOG"),
        TABLE.replace("tabby cat", "tabby_cat").replace(",", " "),
        "\n".join("\t".join(row.split(",")[::-1]) for row in TABLE.splitlines()[1:]),
        "\n".join(f"{i or 'no'},{row}" for i, row in enumerate(TABLE.splitlines())),
    ],
)
def test_a_class_table_as_people_save_it(file, text):
    assert read_groups(file(text), CLASSES) == ["dog", "tree", "dog", "cat"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("oak", "oka"), "no row for 'oak'"),
        (TABLE + "pug,cat\n", "line 7: 'pug' is in both 'dog' and 'cat'"),
        (TABLE.replace("oak,tree", "oak,"), "line 3: expected two cells"),
        (TABLE.replace("oak,tree", "oak,tree,big"), "line 3"),
    ],
)
def test_a_faulty_class_table(file, text, cause):
    with pytest.raises(InputError, match=cause):
        read_groups(file(text), CLASSES)


@pytest.mark.parametrize("header", ["", "Parent,Child\n"])
@pytest.mark.parametrize("step", [1, -1], ids=["parent first", "child first"])
def test_levels_follow_the_longest_path(file, header, step):
    text = "\n".join(",".join(row.split(",")[::step]) for row in (header + EDGES).splitlines())
    hierarchy = read_hierarchy(file(text), None, CLASSES)
    assert names(by_level(CLASSES, hierarchy, 1)) == ["animal", "oak", "animal", "animal"]
    assert names(by_level(CLASSES, hierarchy, 2)) == ["canine", "oak", "canine", "tabby cat"]
    assert len(by_level(CLASSES, hierarchy).groups) == 2


def test_the_direction_is_found_when_classes_match_by_name(file):
    classes = ["Cat", "Dog", "Oak"]
    hierarchy = read_hierarchy(file("cat,pet\ndog,pet\noak,tree\npet,all\ntree,all"), None, classes)
    assert names(by_level(classes, hierarchy, 1)) == ["pet", "pet", "tree"]


def test_equal_paths_do_not_depend_on_the_order_of_the_file(file):
    edges = ["root b", "root a", "b x", "a x", "b y"]
    for lines in (edges, edges[::-1]):
        hierarchy = read_hierarchy(file("\n".join(lines)), None, ["x", "y"])
        assert names(by_level(["x", "y"], hierarchy, 1)) == ["a", "b"]


def test_categories_are_the_nearest_listed_ancestor(file):
    hierarchy = read_hierarchy(file(EDGES), None, CLASSES)
    nodes = read_nodes(file("animal\n\npet the tame ones\n", "nodes.txt"), hierarchy)
    assert names(by_nodes(CLASSES, hierarchy, nodes)) == ["pet", "oak", "pet", "animal"]


def test_cycles_and_unknown_classes_are_named(file):
    with pytest.raises(InputError, match="cycle, animal > canine > dog > animal"):
        read_hierarchy(file(EDGES + "dog,animal\n"), None, CLASSES)
    with pytest.raises(InputError, match="no node for 'elm'"):
        by_level(["pug", "elm"], read_hierarchy(file(EDGES), None, CLASSES))


def test_wordnets_database_equals_an_edge_list_with_names(file):
    database = file(
        "  1 A licence comes first.\n"
        "00000010 03 n 01 entity 0 001 ~ 00000020 n 0000 | all\n"
        "00000020 03 n 02 domestic_dog 0 dog 1 001 @ 00000010 n 0000 | barks @ 1\n"
        "00000030 03 n 01 pug 0 002 #m 00000010 n 0000 @ 00000020 n 0000 | small\n"
        "00000040 03 n 01 Lassie 0 001 @i 00000020 n 0000 | one dog\n",
        "wordnet/dict/data.noun",
    )
    edges = file("n00000010 n00000020\nn00000020 n00000030\nn00000020 n00000040\n")
    words = file("n00000020\tdomestic dog, dog\nn00000040\tLassie\n", "words.txt")
    classes = ["n00000030", "lassie"]
    for hierarchy in (
        read_hierarchy(database.parent.parent, None, classes),
        read_hierarchy(edges, words, classes),
    ):
        assert by_level(classes, hierarchy, 1) == Problem([0, 0], ["domestic dog"])


def test_clustering_finds_planted_groups_without_warnings(capfd):
    rng = np.random.default_rng(0)
    means = 10 * np.eye(3)[[0, 1, 2, 0, 1, 2, 2]] + rng.normal(0, 0.1, (7, 3))
    assert by_clustering(means, 3, seed=0).group_of == [0, 1, 2, 0, 1, 2, 2]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match="only 7 classes"):
        by_clustering(means, 8, seed=0)


def test_the_thesis_table_on_tiny_imagenet(real_data):
    classes = (real_data / "tiny-imagenet-200/wnids.txt").read_text().split()
    table = Location.of(real_data / "hierarchy/ilsvrc_basic_level.txt")
    assert len(set(read_groups(table, classes))) == 154
