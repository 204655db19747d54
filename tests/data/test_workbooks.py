"""Workbooks are tables like any other."""

import zipfile

import openpyxl
import pytest

from tests.helpers import labels_by_id, write
from univ_ray.data.layouts import read_samples
from univ_ray.data.tables import read_rows, read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

HEADER = ["Image ID", "Grade label"]
ROWS = [[12, 1], [13, 2.0], [14, 1], [15, 2]]
LABELS = {f"scans/00{number}.png": [str(int(grade))] for number, grade in ROWS}
NOTES = [["Graded in March"], ["Ask before sharing"]]


def save(file, sheets, merge=None, hidden=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        if merge:
            sheet.merge_cells(merge)
    workbook.save(file)
    return file


@pytest.fixture
def root(tmp_path):
    for path in LABELS:
        write(tmp_path / path, b"")
    return tmp_path


def test_the_table_is_found_among_sheets_and_below_a_title(root):
    table = [["Study 7"], [], [None, *HEADER], *([None, *row] for row in ROWS)]
    legend = [["code", "meaning"], [1, "mild"], [2, "severe"]]
    file = save(root / "grades.xlsx", {"Notes": NOTES, "Data": table, "Key": legend, "Sheet4": []})
    write(root / "~$grades.xlsx", "Excel's lock file")
    for path in (root, file):
        samples = read_samples(str(path))
        assert (labels_by_id(samples), samples.warnings) == (LABELS, ())


def test_sheets_may_be_the_splits(root):
    file = save(root / "t.xlsx", {"Train": [HEADER, *ROWS[:3]], "Test": [HEADER, ROWS[3]]})
    assert read_samples(str(file)).splits().tolist() == ["train", "train", "train", "test"]


def test_sheets_that_disagree_are_offered_in_turn(root):
    second = [HEADER, *([number, 3 - grade] for number, grade in ROWS)]
    file = save(root / "t.xlsx", {"Ann": [HEADER, *ROWS], "Bob": second})
    with pytest.raises(InputError, match="sheet=Ann"):
        read_samples(str(file))
    assert labels_by_id(read_samples(f"{file}:sheet=Ann")) == LABELS
    with pytest.raises(InputError, match="no sheet 'Anne'"):
        read_samples(f"{file}:sheet=Anne")


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    file = save(tmp_path / "t.xlsx", {"A": [["owl", "bird"], ["jay"]]}, merge="B1:B2")
    assert [row.cells for row in read_rows(Location.of(file))] == [["owl", "bird"], ["jay", "bird"]]


def test_the_shared_reader_takes_the_only_table(tmp_path):
    table = [["method", "score"], [], ["net", 81.5], ["wide net", 80.0]]
    file = Location.of(save(tmp_path / "t.xlsx", {"A": NOTES, "B": table, "C": ROWS}, hidden="C"))
    assert read_rows(file)[1:] == [(3, ["net", "81.5"]), (4, ["wide net", "80"])]
    assert read_text(file).splitlines()[1] == "net\t81.5"
    save(file.path, {"B": table, "C": ROWS})
    with pytest.raises(InputError, match="'B', 'C' each hold a table"):
        read_rows(file)


def test_an_opendocument_spreadsheet(root):
    def cell(value):
        if isinstance(value, str):
            attributes = f'office:value-type="string" office:string-value="{value}"'
        else:
            attributes = f'office:value-type="float" office:value="{value}"'
        return f"<table:table-cell {attributes}/>"

    rows = (f"<table:table-row>{''.join(map(cell, r))}</table:table-row>" for r in [HEADER, *ROWS])
    with zipfile.ZipFile(root / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table = f'<table:table table:name="A">{"".join(rows)}</table:table>'
        archive.writestr("content.xml", f"<office:spreadsheet>{table}</office:spreadsheet>")
    assert labels_by_id(read_samples(str(root))) == LABELS


def test_a_damaged_workbook_is_named(root):
    write(root / "labels.xls", "not a workbook")
    with pytest.raises(InputError, match=r"labels\.xls: not a readable workbook"):
        read_samples(str(root))
