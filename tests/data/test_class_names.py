"""Class names become words, and a user's list of classes is read or refused."""

import pytest

from univ_ray.data.class_names import MAX_CLASSES, NamedClass, read_classes, to_words
from univ_ray.errors import InputError


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ("002.Laysan_Albatross golden_retriever", "laysan albatross|golden retriever"),
        ("AnnualCrop TVRemote iPhone CDs C++", "annual crop|tv remote|iphone|cds|c++"),
        ("n02099601 n01440764 n02085620-Chihuahua", "golden retriever|tench|chihuahua"),
        ("01_palm 10-down", "palm|down"),
        ("5_dollars 10_dollars", "5 dollars|10 dollars"),
        ("7_up 737-800 0 Écureuil", "7 up|737-800|0|écureuil"),
    ],
)
def test_labels_become_words(labels, words):
    assert to_words(labels.split()) == words.split("|")


def test_synsets_with_one_lemma_are_told_apart_by_their_definitions():
    bird, machine = to_words(["n02012849", "n03126707"])
    assert bird.startswith("crane, ")
    assert "bird" in bird
    assert "heavy objects" in machine


HERON = NamedClass("Grey heron", "grey heron", ("tall, grey",))
OTHERS = [NamedClass("barn owl", "barn owl"), NamedClass("None", "none")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Grey heron\ttall, grey\nbarn owl\n\nNone\n"),
        ("a.csv", 'Grey heron,"tall, grey"\nbarn owl\nNone\n'),
        ("a.csv", "class,description\nGrey heron,tall, grey\nbarn owl,\nNone,\n"),
        ("a.csv", "id;Description;Name\n1;tall, grey;Grey heron\n2;;barn owl\n3;;None\n"),
    ],
)
def test_a_file_gives_names_and_descriptions(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_classes(str(tmp_path / name)) == [HERON, *OTHERS]


def test_names_come_from_a_list_in_any_form(tmp_path):
    (tmp_path / "a.txt").write_text("barn owl\nNone\n")
    (tmp_path / "a.csv").write_text("Class\nbarn owl\nNone\n")
    for given in ("barn owl, None", ["barn owl", "None"], *map(str, tmp_path.iterdir())):
        assert read_classes(given) == OTHERS
    assert read_classes({"Grey heron": "tall, grey"}, at_least=1) == [HERON]
    (tmp_path / "a.txt").write_text("label\nbox\n")
    assert [named.label for named in read_classes(f"{tmp_path}/a.txt")] == ["label", "box"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("heron,,wren", "name 2 is empty"),
        ("heron,_", "name 2 is empty"),
        ("", "name 1 is empty"),
        ("barn owl,wren,Barn_Owl", "'Barn_Owl' repeats 'barn owl'"),
        ("heron", "at least 2"),
        ("missing.txt", "no such file"),
        ("heron,n99999999", "n99999999 is not among"),
        (["x"] * (MAX_CLASSES + 1), "25,001 are more than the limit of 25,000"),
    ],
)
def test_bad_classes_are_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        read_classes(given)


def test_descriptions_weigh_as_much_as_the_name_unless_it_is_a_code():
    prompts = ["a {}", "the {}"]
    assert HERON.texts(prompts) == {"a grey heron": 0.25, "the grey heron": 0.25, "tall, grey": 0.5}
    assert NamedClass("3", "3", ("a wren",)).texts(prompts) == {"a wren": 1}
    assert NamedClass("3", "3").texts(prompts) == {"a 3": 0.5, "the 3": 0.5}
