import json

import pytest

from tests.helpers import write
from univ_ray.data.boxes import read_boxes
from univ_ray.data.captions import with_captions
from univ_ray.data.layouts import read_samples
from univ_ray.data.references import make_image_lookup
from univ_ray.errors import InputError
from univ_ray.storage import Location

ROWS = [(f"{n}.jpg", f'A "No. #{k} " dog, {n}; wet') for n in range(8) for k in range(2)]


def table(header, separator, name=str):
    quoted = ((name(image), '"' + text.replace('"', '""') + '"') for image, text in ROWS)
    return header + "".join(f"{separator.join(row)}\n" for row in quoted)


TOKENS = "".join(f"{image}#{k % 2}\t{text}\n" for k, (image, text) in enumerate(ROWS))
FORMS = {
    "tokens.txt": TOKENS,
    "saved.txt": "\ufeffMy captions\r\n\r\n" + TOKENS.replace("\t", " ").replace("\n", "\r\n"),
    "through a spreadsheet.csv": table("", ",", lambda name: f'"{name}#0"'),
    "plain.csv": table("image,caption\n", ","),
    "excel.csv": table(
        "Captions;\n;\n File Name ; TEXT\n", ";", lambda n: f"C:\\photos\\{n.upper()}"
    ),
    "numbered.csv": table("id,image,caption\n", ",", lambda name: f"7,{name}"),
    "results.csv": table("image_name| comment_number| comment\n", "| 0| "),
    "coco.json": json.dumps(
        {
            "images": [{"id": 100 + n, "file_name": f"{n}.jpg"} for n in range(8)],
            "annotations": [{"image_id": 100 + int(i[0]), "caption": f"{t}\n"} for i, t in ROWS],
        }
    ),
}


@pytest.fixture
def read(tmp_path):
    for number in range(8):
        write(tmp_path / f"photos/{number}.jpg", b"?")
    samples = read_samples(str(tmp_path / "photos"), labelled=False)
    return lambda name, text: with_captions(samples, Location.of(write(tmp_path / name, text)), 0)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_captions(read, name):
    found = read(name, FORMS[name])
    assert found.texts == [text for _, text in ROWS]
    assert found.starts.tolist() == list(range(0, 17, 2))
    assert sorted(found.samples.splits()) == ["test"] * 2 + ["train"] * 4 + ["val"] * 2
    assert not found.samples.skipped


def test_flickrs_lists_give_the_splits_and_what_is_left_out_is_listed(read, tmp_path):
    for split, numbers in {"train": "0123", "dev": "4", "test": "56"}.items():
        write(tmp_path / f"Flickr_8k.{split}Images.txt", "".join(f"{n}.jpg\n" for n in numbers))
    found = read("tokens.txt", TOKENS + '3.jpg.1#0\t" an open quote\n2.jpg#2\t\n')
    assert found.samples.splits().tolist() == ["train"] * 4 + ["val"] + ["test"] * 2
    assert [path for path, _ in found.samples.skipped] == ["3.jpg.1", "2.jpg", "7.jpg"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,caption\n0.jpg,a dog, wet\n1.jpg,a cat\n", "line 2: 3 cells"),
        ("0.jpg,a dog\n", "needs a header"),
        ("image,caption,text\n0.jpg,a,b\n", "several columns could be its caption"),
        ("image,caption\nother.jpg,a dog\n", "names none of the images"),
        ("image,caption,split\n0.jpg,a,train\n0.jpg,b,test\n", "in both train and test"),
        (TOKENS.replace("wet\n", "wet\tchecked\n", 1), "line 1:"),
        ("image,caption,caption_2\n0.jpg,a,b\n", "several captions"),
        ("image,caption\n0.jpg,\"['a', 'b']\"\n", "several captions"),
        (TOKENS + "a stray line\n", "line 17"),
    ],
)
def test_what_is_unclear_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read("captions.csv", text)


def test_with_only_a_test_list_the_other_images_train(read, tmp_path):
    write(tmp_path / "test.txt", "6.jpg\n7.jpg\n")
    assert (read("tokens.txt", TOKENS).samples.splits() == "test").tolist() == [0] * 6 + [1] * 2


def test_a_name_must_fit_one_image():
    find = make_image_lookup(["a/1.jpg", "b/1.jpg", "a/2.jpg", "3"], Location.of("table"))
    names = ["x\\b\\1.jpg", "2", "3.jpg", "b/2.jpg", "2.png"]
    assert list(map(find, names)) == ["b/1.jpg", "a/2.jpg", "3", None, None]
    with pytest.raises(InputError, match="could be any of"):
        find("1.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "image,left,top,right,bottom\n1.jpg,1.5,2,11.5,22\nother.jpg,0,0,5,5\n",
        "Boxes\nFile;X;Y;Width;Height\n\n1.jpg;1,5;2;10;20\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\n1.jpg,640,480,dog,1.5,2,11.5,22\n",
    ],
)
def test_boxes(tmp_path, text):
    file = Location.of(write(tmp_path / "boxes.csv", text))
    assert read_boxes(file, ["a/1.jpg"]) == {"a/1.jpg": [(1.5, 2, 11.5, 22)]}


@pytest.mark.parametrize("row", ["0.1,0.1,0.9,0.9", "9,9,2,2", "1,1,,9"])
def test_what_is_not_a_box_in_pixels_is_refused(tmp_path, row):
    file = write(tmp_path / "boxes.csv", f"image,left,top,right,bottom\n1.jpg,{row}\n")
    with pytest.raises(InputError, match=r"line 2: .* is not a box"):
        read_boxes(Location.of(file), ["1.jpg"])
