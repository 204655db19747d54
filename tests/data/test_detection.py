"""Data in the shapes that people have: read rightly, or refused with a line that then works."""

import json
import pickle
import shlex
import unicodedata
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.helpers import class_folders, contents, encoded, labels_by_id, picture, write
from univ_ray.cli import main
from univ_ray.data.hierarchy import read_hierarchy
from univ_ray.data.images import decode
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import short_names
from univ_ray.data.samples import truth_of
from univ_ray.errors import InputError
from univ_ray.storage import Location

# Each image's number, class and split. Numbers run against the classes and the splits.
ITEMS = [
    (str(20 - n), ["owl", "jay", "tit"][n % 3], "test" if n % 4 == 1 else "train")
    for n in range(12)
]


def lay_out(root, pattern, tables=None):
    """Write the images, and tables of a header and a row's pattern. `{s}` in a name splits one."""
    for k, c, s in ITEMS:
        write(root / pattern.format(k=k, c=c, s=s, half=int(k) % 2), picture(k))
    for name, (header, row) in (tables or {}).items():
        for split in ("train", "test") if "{s}" in name else [None]:
            rows = (
                row.format(k=k, c=c, s=s, half=int(k) % 2, flag=s == "test", number=ord(c[0]))
                for k, c, s in ITEMS
                if split in (s, None)
            )
            write(root / name.format(s=split), "\n".join(filter(None, [header, *rows])))
    return str(root)


def read(path):
    samples = read_samples(path)
    assert samples.task == "single-label"
    return contents(samples)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found = read(lay_out(tmp_path_factory.mktemp("clean"), "{s}/{c}/{k}.png"))
    assert sorted((c, s) for _, (c,), s in found) == sorted((c, s) for _, c, s in ITEMS)
    return found


SHAPES = {
    "ids in two folders": ("part_{half}/{k}.jpg", {"info.csv": ("image_id,dx,set", "{k},{c},{s}")}),
    "another machine's paths": (
        "data/{s}/{k}.jpg",
        {"all.csv": ("file,breed", "C:\\Users\\me\\data\\{s}\\{k}.jpg,{c}")},
    ),
    "ids that lost their zeros": ("000{k}.jpg", {"t.csv": ("id,class,set", "{k}.0,{c},{s}")}),
    "urls": (
        "{s}/{k}.jpg",
        {"x.tsv": ("url\tlabel", "https://host.example/a%20b/{s}/{k}.JPG\t{c}")},
    ),
    "a table for each split": ("{s}_images/{k}.png", {"{s}.csv": ("id_code,kind", "{k},{c}")}),
    "a numbering first": ("{k}.png", {"t.csv": ("id,name,y,is_test", "1{half},{k},{c},{flag}")}),
    "storage folders": (
        "batch{half}/{k}.png",
        {"log.csv": ("photo,bird,usage", "{k}.png,{c},{s}")},
    ),
    "a table of splits": ("{c}/{k}.png", {"folds.csv": ("image,split", "{c}/{k}.png,{s}")}),
    "lists of splits": ("all/{c}/{k}.png", {"lists/{s}_files.txt": ("", "{c}/{k}")}),
    "a table that agrees": ("{c}/{k}.png", {"about.csv": ("file,taxon,split", "{k},_{c},{s}")}),
    "captions": ("{s}/{c}/{k}.png", {"captions.csv": ("image,caption", "{k}.png,bird {k}")}),
    "a read-me": ("{s}/{c}/{k}.png", {"README.txt": ("", "{k}.png is nice")}),
    "storage within splits": ("{s}/day{half}/{c}/{k}.png", {}),
    "masks in the same folder": ("{s}/{c}/{k}.png", {"train/owl/20_mask.png": ("", "")}),
    "masks in their own": ("{s}/{c}/images/{k}.png", {"train/owl/masks/20.png": ("", "")}),
    "a column named test": ("{k}.png", {"t.csv": ("file,class,test", "{k}.png,{c},{flag}")}),
    "a column of folders": (
        "x{half}/{k}.png",
        {"labels.csv": ("dir,file,label,set", "x{half},{k}.png,{c},{s}")},
    ),
    "capitals in a name": (
        "all/{c}/{k}.png",
        {"{s}Images.txt": ("# one\n# id list", "{c}/{k}.png")},
    ),
    "lists with glued names": ("{c}/{k}.png", {"{s}list01.txt": ("", "{c}/{k}.png {number}")}),
    "splits under the name category": (
        "{k}.png",
        {"t.csv": ("file,category,species", "{k}.png,{s},{c}")},
    ),
    "a class's name again below its splits": ("{c}/{s}/{c}_images/{k}.png", {}),
    "wrapped twice": ("{s}/v2/photos/{c}/{k}.png", {}),
}


@pytest.mark.parametrize(("pattern", "tables"), SHAPES.values(), ids=SHAPES)
def test_shapes(pattern, tables, expected, tmp_path):
    assert read(lay_out(tmp_path, pattern, tables)) == expected


DOUBTS = {
    "domains or classes": ("{s}/{half}x/{c}/{k}.png", {}, 0),
    "two columns": ("{k}.png", {"t.csv": ("file,colour,bird,split", "{k}.png,s{half},{c},{s}")}, 1),
    "folders or a table": ("{s}/{c}/{k}.png", {"t.csv": ("file,class", "{k},x{half}")}, 1),
    "classes above or below the splits": ("x{half}/{s}/{c}/{k}.png", {}, 0),
    "a camera after the label": ("{s}/{k}.png", {"t.txt": ("", "{s}/{k}.png {c} cam{half}")}, 0),
    "a number beside each name": ("{s}/{k}.png", {"all.csv": ("", "{k}.png,{number},{c}")}, 1),
    "five-digit shards": ("0000{half}/{k}.png", {"t.lst": ("", "{k}.png,{c},{s}")}, 0),
    "a column before the path": ("{s}/{k}.png", {"{s}.txt": ("", "p{k} {k}.png {c} x{half}")}, 0),
}


@pytest.mark.parametrize(("pattern", "tables", "choice"), DOUBTS.values(), ids=DOUBTS)
def test_a_refusal_prints_the_line_for_each_reading(pattern, tables, choice, expected, tmp_path):
    with pytest.raises(InputError) as refusal:
        read(lay_out(tmp_path / "my data", pattern, tables))
    paths = [shlex.split(line)[0] for line in str(refusal.value).splitlines()[1:]]
    readings = list(map(read, paths))
    assert [reading == expected for reading in readings] == [n == choice for n in range(len(paths))]
    assert len(paths) == 2


@pytest.mark.parametrize(
    ("name", "header", "cell"),
    [
        ("test.csv", "id,ward", "{}"),
        ("test.csv", "id,label", "0"),
        ("predictions.csv", "id,label", "{}"),
        ("sample_submission.csv", "id,label", "{}"),
    ],
)
def test_withheld_test_labels_are_not_invented(name, header, cell, tmp_path):
    for number in range(16):
        write(tmp_path / f"{'train' if number < 8 else 'test'}/p{number}.png", picture(number))
    write(
        tmp_path / "train.csv", "id,ward,label\n" + "".join(f"p{n},1,{n % 2}\n" for n in range(8))
    )
    rows = (f"p{number},{cell.format(number % 2)}" for number in range(8, 16))
    write(tmp_path / name, "\n".join([header, *rows]))
    samples = read_samples(str(tmp_path))
    assert (list(samples.splits()), len(samples.skipped)) == (["train"] * 8, 8)


def by(key, make):
    return {item[key]: [make(*one) for one in ITEMS if one[key] == item[key]] for item in ITEMS}


BIRDS = ["tit", "owl", "jay"]
FILES, LABELS, SPLITS = ([f"{k}.png" for k, _, _ in ITEMS], *list(zip(*ITEMS, strict=True))[1:])
COLUMNS = {"file": FILES, "label": LABELS, "split": SPLITS}
JSON_SHAPES = {
    "columns": COLUMNS,
    "numbered columns": {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
    "a header and rows": {"columns": [*COLUMNS], "data": [*zip(*COLUMNS.values(), strict=True)]},
    "rows for each split": by(2, lambda k, c, s: [f"{k}.png", c]),
    "objects for each split": by(2, lambda k, c, s: {"id": k, "class": c}),
    "names for each class": by(1, lambda k, c, s: f"{s}/{k}.png"),
    "numbers and their names": {
        "about": {"classes": BIRDS},
        "list": [{"img": f"{k}.png", "gt_label": BIRDS.index(c)} for k, c, _ in ITEMS],
    },
    "numbered rows": {n: {"image_id": int(k), "label": c} for n, (k, c, _) in enumerate(ITEMS)},
    "numbers for each class": by(1, lambda k, c, s: int(k)),
    "columns under file names": {
        "label": dict(zip(FILES, LABELS, strict=True)),
        "set": dict(zip(FILES, SPLITS, strict=True)),
    },
    "each image's own list": {f"{k}.png": {"label": c, "classes": [k]} for k, c, _ in ITEMS},
    "a label for each id": {"classes": BIRDS, "labels": {k: BIRDS.index(c) for k, c, _ in ITEMS}},
}


@pytest.mark.parametrize("content", JSON_SHAPES.values(), ids=JSON_SHAPES)
def test_json_of_any_shape(content, expected, tmp_path):
    file = write(tmp_path / "my_labels.json", json.dumps(content))
    assert read(lay_out(tmp_path, "{s}/{k}.png")) == read(str(file)) == expected


STRAY = {
    "checksums.json": {f"{c}/{n}.png": f"ab{n}" for n, c in enumerate(BIRDS * 4)},
    "log.json": [{"epoch": n, "mode": ["train", "val"][n % 2], "path": "x"} for n in range(12)],
    "categories.json": [{"id": 2 * n, "label": f"c{n}"} for n in range(11)],
    "meta.json": {"items": [{"image": f"{n}.png", "annotations": [{"result": 1}]} for n in (1, 2)]},
    "label_map.json": dict(enumerate(BIRDS)),
    "few_shot.json": {"train": ["tit/0.png", "owl/1.png", "jay/2.png"], "val": ["tit/3.png"]},
    "folds.json": {"train": list(range(8)), "val": list(range(8, 12))},
}


@pytest.mark.parametrize("name", STRAY)
def test_stray_json_changes_nothing(name, tmp_path):
    for number, bird in enumerate(BIRDS * 4):
        write(tmp_path / f"{bird}/{number}.png", picture(number))
    without = read(str(tmp_path))
    write(tmp_path / name, json.dumps(STRAY[name]))
    assert read(str(tmp_path)) == without
    if name in ("few_shot.json", "folds.json"):
        assert name in read_samples(str(tmp_path)).warnings[0]


def test_rows_without_a_header_may_end_in_several_labels(tmp_path):
    rows = ["20.png,owl", "19.png,jay,owl", "18.png,tit,jay,owl", "17.png"]
    write(tmp_path / "t.csv", "\n".join(rows))
    found = labels_by_id(read_samples(lay_out(tmp_path, "{k}.png") + "/t.csv"))
    assert list(found.values()) == [[], ["jay", "owl", "tit"], ["jay", "owl"], ["owl"]]
    rows = ["20.png,owl", "19.png,jay,wren", "18.png,jay", "17.png,owl"]
    write(tmp_path / "t.csv", "\n".join(["16.png,owl,wren", *rows]))
    assert "further cells" in read_samples(f"{tmp_path}/t.csv").warnings[0]


def test_a_label_by_its_place_is_that_column_and_keeps_its_words(tmp_path):
    lay_out(tmp_path, "my pics/{k}.png")
    for rows in (["20.png,red fox,owl", "19.png,owl,"], ["20.png red fox", "19.png owl"]):
        file = write(tmp_path / "t.txt", "\n".join(f"my pics/{row}" for row in rows))
        assert [*labels_by_id(read_samples(f"{file}:label=2")).values()] == [["owl"], ["red fox"]]


def test_a_lone_table_with_a_glued_name_has_no_split(tmp_path):
    lay_out(tmp_path, "{k}.png", {"trainset.csv": ("file,label", "{k}.png,{c}")})
    assert set(read_samples(str(tmp_path)).splits()) == {"unsplit"}


def test_empty_cells_among_zeros_get_a_warning_and_may_be_unknown(tmp_path):
    file = write(tmp_path / "t.csv", "file,a,b\n20.png,1,0\n19.png,0,1\n18.png,1,")
    lay_out(tmp_path, "{k}.png")
    assert "missing=empty" in read_samples(str(file)).warnings[0]
    samples = read_samples(f"{file}:missing=empty")
    assert truth_of(samples.table, 2, samples.task).tolist() == [[1, -1], [0, 1], [1, 0]]


UNCLEAR_JSON = {
    "a row for each name": {f"{k}.png": [c, s] for k, c, s in ITEMS},
    "columns for each split": {
        f"{s}_{name}": [f"{one[0]}.png" if name == "images" else one[1] for one in own]
        for s, own in by(2, lambda *item: item).items()
        for name in ("images", "labels")
    },
    "a 0 or 1 for each class": {
        "classes": BIRDS,
        "labels": {f"{k}.png": [int(c == bird) for bird in BIRDS] for k, c, _ in ITEMS},
    },
    "numbered lists": {n: [f"{k}.png", c] for n, (k, c, _) in enumerate(ITEMS)},
    "rows of two shapes": {"columns": ["file", "label"], "data": [FILES[:2], 7]},
    "objects for each class": by(1, lambda k, c, s: {"file": f"{k}.png"}),
}


@pytest.mark.parametrize("content", UNCLEAR_JSON.values(), ids=UNCLEAR_JSON)
def test_json_of_no_plain_shape_is_refused_until_it_has_objects(content, expected, tmp_path):
    file = write(tmp_path / "my_labels.json", json.dumps(content))
    with pytest.raises(InputError, match=r"one object an image|List the classes|named `label`"):
        read(lay_out(tmp_path, "{s}/{k}.png") + "/my_labels.json")
    with pytest.raises(InputError):
        read(str(tmp_path))
    write(file, json.dumps([{"file": f"{k}.png", "label": c} for k, c, _ in ITEMS]))
    assert read(str(tmp_path)) == expected


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("index", [None, "file"])
def test_json_as_pandas_writes_it(orient, index, expected, tmp_path):
    frame = pd.DataFrame(COLUMNS)
    frame = frame.set_index(index) if index and orient != "records" else frame
    frame.to_json(tmp_path / "frame.json", orient=orient)
    assert read(lay_out(tmp_path, "{k}.png")) == expected


def test_label_studios_full_export(expected, tmp_path):
    tasks = [
        {"data": {"image": f"{k}.png"}, "annotations": [{"result": [{"value": {"choices": [c]}}]}]}
        for k, c, _ in ITEMS
    ]
    write(tmp_path / "project.json", json.dumps(tasks))
    assert read(lay_out(tmp_path, "{s}/{k}.png")) == expected


def test_a_class_in_the_files_name(expected, tmp_path):
    with pytest.raises(InputError, match="names begin with 'jay', 'owl', 'tit'") as refusal:
        read(lay_out(tmp_path, "{s}/{c}.{k}.png"))
    assert read(*shlex.split(str(refusal.value).splitlines()[1])) == expected
    glued = lay_out(tmp_path / "glued", "{s}_{c}/{k}.png")
    assert read(f"{glued}:pattern=_(.+)/") == expected
    for pattern, cause in {"(": "not a regular expression", "wren": "fits the name of no"}.items():
        with pytest.raises(InputError, match=cause):
            read(f"{tmp_path}:pattern={pattern}")


@pytest.mark.parametrize("header", ["", "id label split", "Birds"])
def test_ids_with_labels_of_several_words(header, tmp_path):
    names = {"owl": "great grey owl", "jay": "jay", "tit": "blue tit"}
    write(tmp_path / "t.txt", "\n".join([header, *(f"{k} {names[c]} {s}" for k, c, s in ITEMS)]))
    found = read(lay_out(tmp_path, "{k}.png"))
    assert sorted((c, s) for _, (c,), s in found) == sorted((names[c], s) for _, c, s in ITEMS)


def test_rival_tables_are_offered_with_their_other_splits(expected, tmp_path):
    tables = {"a_{s}.csv": ("id,label", "{k},{c}"), "b_{s}.csv": ("id,label", "{k},x{half}")}
    with pytest.raises(InputError, match="two tables") as refusal:
        read(lay_out(tmp_path, "{k}.png", tables))
    assert read(str(refusal.value).splitlines()[1].strip()) == expected


def test_signs_under_a_header_that_leaves_the_path_out(tmp_path):
    rows = ["20.png 1 -1", "19.png -1  1", "18.png 1 1"]
    lay_out(tmp_path, "{k}.png")
    samples = read_samples(str(write(tmp_path / "t.txt", "\n".join(["3", "hat beard", *rows]))))
    assert list(labels_by_id(samples).values()) == [["beard", "hat"], ["beard"], ["hat"]]
    with pytest.raises(InputError, match="label=3"):
        read_samples(str(write(tmp_path / "t.txt", "\n".join(rows))))
    assert [*labels_by_id(read_samples(f"{tmp_path}/t.txt:label=3")).values()] == [
        *(["1"], ["1"], ["-1"])
    ]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_uncertain_finding_counts_neither_way(suffix, tmp_path):
    names = [write(tmp_path / f"{n}.png", picture(n)).name for n in range(4)]
    table = pa.table({"image": names, "a": [1, 0, -1, 1], "b": [0, 1, 1, -1]})
    if suffix == "csv":
        pyarrow.csv.write_csv(table, tmp_path / "t.csv")
    else:
        images = pa.array([(tmp_path / name).read_bytes() for name in names])
        pq.write_table(table.set_column(0, "image", images), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="missing=-1"):
        read_samples(f"{tmp_path}/t.{suffix}")
    samples = read_samples(f"{tmp_path}/t.{suffix}:missing=-1")
    assert truth_of(samples.table, 2, samples.task).tolist() == [[1, 0], [0, 1], [-1, 1], [1, -1]]


def test_words_that_are_classes_of_their_own_raise_a_doubt(tmp_path):
    cells = ["man", "dog", "dog man", "car dog man"]
    rows = (f"{k}.png,{cell}" for (k, _, _), cell in zip(ITEMS, cells, strict=False))
    write(tmp_path / "t.csv", "\n".join(["file,label", *rows]))
    with pytest.raises(InputError, match="one class or several"):
        read_samples(lay_out(tmp_path, "{k}.png"))
    assert read_samples(f"{tmp_path}:separator=space").classes == ("car", "dog", "man")


def test_a_flat_test_folder_gets_no_classes_from_a_column_of_other_numbers(tmp_path):
    class_folders(tmp_path / "train", ["red", "blue"], 2)
    for number in range(8):
        write(tmp_path / f"test/p{number}.png", picture(number))
    write(tmp_path / "test.csv", "id,ward\n" + "".join(f"p{n},{n % 2}\n" for n in range(8)))
    assert list(read_samples(str(tmp_path)).splits()) == ["train"] * 4


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["mask", "original", "hat"], ("hat", "mask", "original")),
        (["cells/sick", "cells/well", "sick", "well"], ("sick", "well")),
        (["cat", "dog", "no_label"], ("cat", "dog")),
        (["cat/front", "cat/back", "dog/front", "dog/back"], ("cat", "dog")),
    ],
)
def test_which_folders_are_classes(folders, classes, tmp_path):
    assert read_samples(str(class_folders(tmp_path, folders, 2))).classes == classes


def test_options_say_it_outright(expected, tmp_path):
    table = {"lists/t.csv": ("a,b,c,d,e", "{half}.png,{k}.png,{c},{flag},p{k}")}
    lay_out(tmp_path, "elsewhere/{k}.png", table)
    options = "root=../elsewhere:image=b:label=3:split=d:test=true:group=e"
    assert read(path := f"{tmp_path}/lists/t.csv:{options}") == expected
    assert "p20" in read_samples(path).table["group_name"].to_pylist()
    assert short_names([path, f"{tmp_path}/a.csv:label=x", f"{tmp_path}/a.csv:label=y"]) == [
        *("t", "a-x", "a-y")
    ]
    folder = lay_out(tmp_path / "folders", "p{k}/{c}/{s}_set/{k}.png")
    assert read(f"{folder}:levels=group/class/split") == expected
    for wrong, cause in {
        "seperator=x": "Did you mean 'separator'",
        "separator=comma": "has no use",
    }.items():
        with pytest.raises(InputError, match=cause):
            read(f"{folder}:levels=any/class:{wrong}")


def test_a_missing_image_is_never_taken_from_another_folder(tmp_path):
    lay_out(tmp_path, "a/b/{k}.png", {"t.csv": ("id,label", "{k},{c}")})
    (tmp_path / "a/b/20.png").rename(write(tmp_path / "other/20.png", b""))
    write(tmp_path / "other/19.png", picture("another"))
    stamps = read_samples(f"{tmp_path}/t.csv").table.select(["id", "stamp"]).to_pylist()
    assert [row["id"] for row in stamps if not row["id"].startswith("a/b/")] == ["20"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["a", "b", "NA", ""], ("a", "b")),
        ([0, 1, 2, -1], ("0", "1", "2")),
        ([-1, 1, -1, 1], ("-1", "1")),
        ([0.0, 1.0, float("nan"), 1.0], ("0", "1")),
        (["Mild", "None", "Severe", "None"], ("Mild", "None", "Severe")),
        (["dent", "None", "chip", "dent"], ("None", "chip", "dent")),
        (["0", "None", "1", "1"], ("0", "1")),
        (["a;b", "a", "b", "N/A"], ("a", "b")),
        (["é", unicodedata.normalize("NFD", "é"), "ka", "na"], ("ka", "na", "é")),
        ([-1, 0, 1, 1], None),
        (["EU", "NA", "AS", "EU"], None),
    ],
)
def test_labels_mean_the_same_in_every_format(suffix, cells, classes, tmp_path):
    file = tmp_path / f"t.{suffix}"
    rows = [
        {"image": write(tmp_path / f"{n}.png", picture(n)).name, "label": c}
        for n, c in enumerate(cells)
    ]
    if suffix == "parquet":
        embedded = [row | {"image": (tmp_path / row["image"]).read_bytes()} for row in rows]
        pq.write_table(pa.Table.from_pylist(embedded), file)
    else:
        lines = ["image,label", *(f"{row['image']},{row['label']}" for row in rows)]
        write(file, "\n".join(lines if suffix == "csv" else map(json.dumps, rows)))
    if classes:
        assert sorted(read_samples(str(file)).classes) == list(classes)
        return
    with pytest.raises(InputError, match="missing label, or a class"):
        read_samples(str(file))
    assert len(read_samples(f"{file}:missing=none").classes) == 3


def test_remarks_may_stand_beside_columns_of_zeros_and_ones(tmp_path):
    rows = ["0.png,1,1,blurred", "1.png,0,1,", "2.png,1,0,", "3.png,0,0,ask again"]
    for index in range(4):
        write(tmp_path / f"{index}.png", picture(index))
    samples = read_samples(str(write(tmp_path / "t.csv", "\n".join(["file,cat,dog,todo", *rows]))))
    assert list(labels_by_id(samples).values()) == [["cat", "dog"], ["dog"], ["cat"], []]


def test_what_is_left_over_is_named(tmp_path, capsys):
    lay_out(tmp_path, "{s}/{c}/{k}.png", {"weights.csv": ("bird,grams", "{c},{half}")})
    for name in ("more.tar.gz", "scans/1.dcm", "test/x.png"):
        write(tmp_path / name, picture(name))
    (tmp_path / "train/owl/back").symlink_to(tmp_path)
    (tmp_path / "train/up").symlink_to(tmp_path.parent)
    assert main(["inspect", str(tmp_path)]) == 0
    first, printed = capsys.readouterr().out.split("\n", 1)
    assert first.endswith("class folders: 12 images in 3 classes (9 train, 3 test); 2 left out.")
    for name in ("weights.csv", "more.tar.gz", "1.dcm", "test/x.png", "train/owl/back", "train/up"):
        assert name in printed


def test_a_zip_is_read_in_place_by_any_process(expected, tmp_path):
    lay_out(tmp_path / "plain", "{s}/{k}.png", {"{s}.csv": ("id,label", "{k},{c}")})
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (tmp_path / "plain").rglob("*.*"):
            archive.write(file, file.relative_to(tmp_path))
    for path in ("all.zip", "all.zip/plain"):
        assert contents(pickle.loads(pickle.dumps(read_samples(f"{tmp_path}/{path}")))) == expected


def test_heic():
    pytest.importorskip("pillow_heif").register_heif_opener()
    assert decode(encoded(picture(0, "red", 64), "HEIF")).resize((1, 1)).getpixel((0, 0))[0] > 150


def test_letter_case_does_not_make_a_second_root(tmp_path):
    edges = write(tmp_path / "is_a.csv", "animal,Bird\nbird,owl\nBIRD,Jay\nanimal,cat\n")
    hierarchy = read_hierarchy(Location.of(edges), None, ["owl", "jay", "cat"])
    assert hierarchy.lineages(["owl", "jay"]) == [["animal", "Bird", c] for c in ("owl", "jay")]
