"""Reading the sheets of Excel and OpenDocument workbooks as rows of text."""

import io

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from univ_ray.errors import InputError
from univ_ray.storage import Location

WORKBOOK_SUFFIXES = ("xlsx", "xlsm", "xlsb", "xls", "ods")


def is_workbook(name: str) -> bool:
    return name.lower().rpartition(".")[2] in WORKBOOK_SUFFIXES


def parse_workbook(content: bytes, file: Location) -> dict[str, list[list[str]]]:
    """Return the cells of each visible sheet, by its name, from row 1 down."""
    has_merges = not file.name.lower().endswith(".ods")  # Calamine cannot read those of ODS.
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = (
            s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible
        )
        return {name: _read_cells(workbook, name, has_merges) for name in visible}
    except CalamineError as error:
        raise InputError(
            f"{file}: not a readable workbook ({error}). Save it again, without a password."
        ) from None


def _read_cells(workbook: CalamineWorkbook, name: str, has_merges: bool) -> list[list[str]]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged down several rows stores its value only in the first.
    for (top, left), (bottom, _) in (sheet.merged_cell_ranges or ()) if has_merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _format_cell(value: object) -> str:
    """Return a cell as text. A workbook stores every number as a float, so 12.0 becomes 12."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
