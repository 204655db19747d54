import pytest

from tests.helpers import labels_by_id, picture, write
from univ_ray.data import tables
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError
from univ_ray.storage import Location

A, B, C = "img/a 1.png", "img/b.png", "img/c.png"
CLEAN = f"path,label,split\n{A},tabby cat,train\n{B},dog,train\n{C},dog,test\n"
CELLS = [line.split(",") for line in CLEAN.splitlines()]
SINGLE = {A: ["tabby cat"], B: ["dog"], C: ["dog"]}
MULTI = {A: ["cat", "dog"], B: ["dog"], C: ["cat"]}


@pytest.fixture
def read(tmp_path):
    for name in (A, B, C):
        write(tmp_path / name, picture(name))
    return lambda text, name="m.csv": read_samples(str(write(tmp_path / name, text)))


SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case and spaces": CLEAN.replace("path,label,split", " File Name , LABEL,Split "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Our pets, 2024\n" + CLEAN,
    "padded title": "Our pets;;\n;;\n" + CLEAN.replace(",", ";"),
    "backslashes": CLEAN.replace("/", "\\"),
    "a stray delimiter": CLEAN.replace("tabby cat", "tabby cat;"),
    "dot slash": CLEAN.replace("img/", "./img/"),
    "split spelling": CLEAN.replace("train", "Training").replace("test", "TEST"),
    "no header": CLEAN.partition("\n")[2],
    "row numbers": "\n".join(f"{i or ''},{row}" for i, row in enumerate(CLEAN.splitlines())),
    "empty columns": "\n".join(f",{row},," for row in CLEAN.splitlines()),
    "repeated header": CLEAN.replace(f"{C},", f"path,label,split\n{C},"),
    "other columns": f"set,size,label,img\ntrain,1,tabby cat,{A}\ntrain,2,dog,{B}\ntest,3,dog,{C}",
    "lines": CLEAN.partition("\n")[2].replace(",", " "),
    "lines with a header": CLEAN.replace(",", " "),
    "a footer": CLEAN + "Total,3,\nChecked in May",
    "aligned": "".join(f"{a:14}{b:12}{c}\n" for a, b, c in CELLS),
    "aligned without a header": "".join(f"{a:11} {b:9} {c}\n" for a, b, c in CELLS[1:]),
    "aligned to the right": "".join(f"{a:>13}{b:>11}{c:>7}\n" for a, b, c in CELLS),
    "aligned below a title": "Our pets\n" + "".join(f"{a:14}{b:12}{c}\n" for a, b, c in CELLS),
    "class columns": f"path;dog;tabby cat;split\n{A};0;1,0;train\n{B};1;;train\n{C};TRUE;0;test",
}


@pytest.mark.parametrize("text", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_manifest_as_people_save_it(read, text):
    samples = read(text)
    assert (labels_by_id(samples), samples.task) == (SINGLE, "single-label")
    assert samples.splits().tolist() == ["train", "train", "test"]
    assert all(samples.table["stamp"].to_pylist())


@pytest.mark.parametrize(
    "text",
    [
        f"path,label\n{A},cat;dog\n{B},dog\n{C},cat",
        f"path;label\n{A};cat | dog\n{B};dog\n{C};cat",
        f'path,labels\n{A},"cat, dog"\n{B},dog\n{C},cat',
        f"path,tags\n{A},dog cat\n{B},dog\n{C},cat",
        f"path,label\n{A},\"['cat', 'dog']\"\n{B},['dog']\n{C},['cat']",
        f"path,cat,dog\n{A},1,1\n{B},0,1\n{C},1,0",
        f"path,label\n{A},cat\n{B},dog\n{C},cat\n{A},dog",
        f"path cat dog\n{A} 1 1\n{B} 0 1\n{C} 1 0",
        f"{A} cat,dog\n{B} dog\n{C} cat",
    ],
)
def test_multi_label_forms(read, text):
    samples = read(text)
    assert (labels_by_id(samples), samples.task) == (MULTI, "multi-label")


def test_json_lines(read):
    rows = (f'{{"Image": "{path}", "labels": {names}}}' for path, names in MULTI.items())
    assert labels_by_id(read("\n\n".join(rows).replace("'", '"'), "m.jsonl")) == MULTI


def test_a_comma_inside_a_name_is_kept(read):
    samples = read(f'path,label\n{A},"cat, tabby"\n{B},"tench, Tinca"\n{C},"cat, tabby"')
    assert (samples.classes, samples.task) == (("cat, tabby", "tench, Tinca"), "single-label")


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        (f"{A} steam train\n{B} toy train", ("steam train", "toy train")),
        (f"path,class\n{A},Animalia;Aves\n{B},Plantae", ("Animalia;Aves", "Plantae")),
        (f'path,labels\n{A},"cat,dog"\n{B},cat\n{C},"ant,bee"', ("ant", "bee", "cat", "dog")),
    ],
)
def test_where_a_name_ends(read, text, classes):
    assert read(text).classes == classes


def test_a_folders_manifest_wins_over_its_subfolders(read, tmp_path):
    write(tmp_path / "more/d.png", picture("d"))
    text = CLEAN.replace("label", "species")
    read(text, "survey.csv")
    samples = read_samples(str(tmp_path))
    assert labels_by_id(samples) == SINGLE
    assert samples.skipped == (("more/d.png", "nothing labels it"),)


def test_numbers_are_one_class_however_they_are_written(read):
    assert read(f"path;label\n{A};1\n{B};1,0\n{C};2.0").classes == ("1", "2")
    assert read(f"{A},1.000e+00\n{B},1\n{C},1.200e+01").classes == ("1", "12")


def test_a_row_without_a_label_is_listed(read):
    assert read(f"path,label\n{A},\n{B},dog\n{C},cat").skipped == ((A, "it has no class"),)


def test_absolute_paths(read, tmp_path):
    assert labels_by_id(read(CLEAN.replace("img/", f"{tmp_path}/img/"))) == SINGLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'path,label\n{A},"cat,dog"\n{B},dog\n{C},cat', "one class or several"),
        (f"path,label\n{A},cat, tabby\n{B},dog\n{C},dog", "line 2: 3 cells"),
        (f"path,label\n{A},Dog\n{B},dog\n{C},cat", "letter case"),
        (f"path,label\n{A},dog.\n{B},dog\n{C},cat", "closing full stop"),
        (f"path,label\n{A},\uff44\uff4f\uff47\n{B},dog\n{C},cat", "form of their letters"),
        (f"path,colour,shape\n{A},red,round\n{B},red,flat", "which column holds the labels"),
        (f"path,cat,dog\n{A},1,0\n{B},0,1\n{C},2,0", "line 4: '2' under 'cat'"),
        (f"path,labels\n{A},red car\n{B},blue car\n{C},red bus\n{C},blue bus", "or several"),
        (f"path,cat,tag\n{A},1,0\n{B},0,1", "could be the label"),
        (f'path,label\n{A},"[0, 1]"\n{B},"[1, 0]"', "vectors of 0 and 1"),
        (f"{A} 0 1\n{B} 1 0", "label=2"),
        (f"{A} cat train\n{B} dog test\n{C} dog tset", "'tset' is not a split"),
        (f"path,label,fold\n{A},cat,train\n{B},dog,eval", "'eval' is not a split"),
        (CLEAN.replace("test", "tset"), "line 4: 'tset' is not a split"),
        (f"{CLEAN}{B},dog,test", "in both train and test"),
        (CLEAN.replace("img/", "elsewhere/"), "none of its images exist"),
        (CLEAN.replace("tabby", '"tabby'), "quote"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), "NUL character"),
        ("", "empty"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("start", ["file://", "file:", "FILE://localhost"])
def test_file_addresses(start, tmp_path):
    images = [write(tmp_path / "my photos" / name, b"") for name in ("bär #1.png", "100%.png")]
    rows = (f"{image.as_uri().replace('file://', start)},c{n}" for n, image in enumerate(images))
    file = write(tmp_path / "tables/t.csv", "\n".join(["image,label", *rows]))
    samples = read_samples(str(file))
    assert labels_by_id(samples) == {str(images[0]): ["c0"], str(images[1]): ["c1"]}
    assert all(samples.table["stamp"].to_pylist())


@pytest.mark.parametrize("row", ["{:8}{:10}{}", "{} {:7} {}", "{} {} {}"])
def test_two_columns_of_words_are_not_read_as_one_label(row, tmp_path):
    flaws = ["dent", "scratch", "chip"] * 4
    lines = [row.format(f"{n:02}.png", flaws[n], ("matt", "glazed")[n % 2]) for n in range(12)]
    for number in range(12):
        write(tmp_path / f"{number:02}.png", b"")
    file = write(tmp_path / "t.txt", "\n".join(lines))
    with pytest.raises(InputError, match="label=2"):
        read_samples(str(file))
    assert [name for (name,) in labels_by_id(read_samples(f"{file}:label=2")).values()] == flaws


def test_the_shared_reader_keeps_aligned_cells_whole(tmp_path):
    rows = [["method", "top one", "note"], ["wide net", "", "late"], ["net", "81.5", "on time"]]
    file = write(tmp_path / "t.txt", "".join(f"{a:10}{b:9}{c}\n" for a, b, c in rows))
    assert [row.cells for row in tables.read_rows(Location.of(file))] == rows


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="limit"):
        read(CLEAN)


def test_csv_output_keeps_text_from_becoming_a_formula():
    assert tables.to_csv([["=1+1", "@x", "a,b", -2.5]]) == "'=1+1,'@x,\"a,b\",-2.5\n"
