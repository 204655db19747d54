import numpy as np
import pytest
from scipy.io import savemat

from tests.helpers import labels_by_id, write
from univ_ray.data.feature_files import read_feature_files
from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.zeroshot.attributes import read_attributes, read_class_list
from univ_ray.zeroshot.settings import ZeroshotSettings
from univ_ray.zeroshot.side_information import read_side_information

CLASSES = ["grizzly bear", "Zebra"]
EXPECTED = [[0.5, 1], [2, 0]]


def read(path):
    return read_attributes(Location.of(path)).of(CLASSES).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "class,size,furry\nzebra,2,0\ngrizzly bear,0.5,1\n",
        "\ufeffZoo\r\n\r\n Class ;Size;Furry\r\nZEBRA;2;no\r\n;;\r\nGrizzly_Bear;0,5;Yes\r\n",
        "Animals,,\nspecies,size,furry\nzebra,2,0\ngrizzly bear,0.5,1\n",
        "zebra\t2\t0\nokapi\t1\t1\ngrizzly+bear\t.5\t1\n",
        "id,name,size,furry\n1,zebra,2,0\n2,grizzly bear,0.5,1\n",
        "name,id,size,furry\nzebra,1,2,0\ngrizzly bear,2,0.5,1\n",
        "size,Class,furry\n2,zebra,0\n0.5,grizzly bear,1\n",
        ",class,size,furry\n0,zebra,2,0\n1,grizzly bear,0.5,1\n",
        ",0,1\nzebra,2,0\ngrizzly bear,0.5,1\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert read(write(tmp_path / "a.csv", text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("class,a,b\nzebra,2,0\n", "no row for 'grizzly bear'"),
        ("class,a,b\nzebra,2,\ngrizzly bear,1,1\n", "line 2: 'b' is ''"),
        ("class,a,b\nzebra,2,0\nZEBRA,1,0\ngrizzly bear,1,1\n", "'Zebra' is there twice"),
        ("class,a,b\nzebra,2,0\ngrizzly bear,0,5,1\n", "4 cells"),
    ],
)
def test_a_faulty_table_is_explained(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / "a.csv", text))


def test_awas_rows_follow_the_numbers_and_its_missing_values_are_filled(tmp_path):
    write(tmp_path / "classes.txt", "     2\tgrizzly+bear\n     1\tzebra\n     3\tox\n")
    write(
        tmp_path / "predicate-matrix-continuous.txt",
        "  2.00   0.00\n  0.50  -1.00\n  9.00   2.00\n",
    )
    assert read(tmp_path) == EXPECTED


def test_cubs_matrix_finds_its_names_one_folder_up(tmp_path):
    write(tmp_path / "classes.txt", "1 001.Zebra\n2 002.Grizzly_Bear\n")
    matrix = write(tmp_path / "attributes/class_attribute_labels_continuous.txt", "2 0\n0.5 1\n")
    assert read(tmp_path) == read(matrix) == EXPECTED


def test_xians_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = np.array([["002.Zebra"], ["001.Grizzly_Bear"]], object)
    places = {"trainval_loc": [[3], [1]], "test_seen_loc": [[4]], "test_unseen_loc": [[2]]}
    savemat(
        tmp_path / "att_splits.mat",
        {"allclasses_names": names, "att": [[2, 0.5], [0, 1]], **places},
    )
    savemat(tmp_path / "res101.mat", {"features": np.eye(3, 4), "labels": [[1], [2], [1], [1]]})
    assert read(tmp_path / "att_splits.mat") == EXPECTED
    samples = read_feature_files(str(tmp_path / "res101.mat"))
    assert [own[0][4] for own in labels_by_id(samples).values()] == list("ZGZZ")
    assert list(samples.splits()) == ["train", "test", "train", "test"]


def test_cubs_two_files_agree_once_matched_by_name(real_data):
    text, matlab = (
        read_attributes(Location.of(real_data / "cub200" / n)) for n in (".", "att_splits.mat")
    )
    assert text.classes != matlab.classes
    assert matlab.of(text.classes) == pytest.approx(text.values, abs=1e-4)


@pytest.mark.parametrize("text", ["zebra\n", "Class\r\n\r\n ZEBRA \r\n", "7 007.Zebra\n"])
def test_a_list_of_classes(tmp_path, text):
    assert read_class_list(Location.of(write(tmp_path / "u.txt", text)), CLASSES) == [1]


def test_ancestors_come_from_a_table_or_from_the_ends_of_names(tmp_path):
    edges = "thing animal\nthing sign\nanimal b\nanimal z1\nsign z2\n"
    files = {
        "is_a": str(write(tmp_path / "edges.txt", edges)),
        "names": str(write(tmp_path / "names.txt", "b bear\nz1 zebra\nz2 zebra\n")),
    }

    def ancestors(**more):
        settings = ZeroshotSettings(targets=["x"], hierarchy=files | more)
        return [own[1:] for own in read_side_information("hierarchy", settings, CLASSES).known]

    with pytest.raises(InputError, match="several, fit 'grizzly bear', 'Zebra'"):
        ancestors()
    table = write(tmp_path / "nodes.csv", "class,node\nzebra,z1\ngrizzly_bear,b\n")
    expected = [["animal", "b", "thing"], ["animal", "thing", "z1"]]
    assert ancestors(under="animal") == ancestors(class_nodes=str(table)) == expected


def test_classes_that_are_numbers_are_matched_by_name_too(tmp_path):
    table = read_attributes(Location.of(write(tmp_path / "a.csv", ",class,legs\n0,1,4\n1,0,2\n")))
    assert table.of(["0", "1"]).tolist() == [[2], [4]]


def test_descriptions_are_read_from_their_own_column(tmp_path):
    text = 'class,group,description\nzebra,horse,"black, white"\ngrizzly bear,bear,brown\n'
    settings = ZeroshotSettings(targets=["x"], descriptions=str(write(tmp_path / "d.csv", text)))
    assert read_side_information("text", settings, CLASSES).known == ["brown", "black, white"]
