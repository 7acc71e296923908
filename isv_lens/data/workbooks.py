"""Excel workbooks, as the text that their cells show."""

import re
import warnings
import zipfile
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_BYTES, MAX_ROWS, check_limit

# A cell whose text is lost stands as the DataError that says why, which matters only if its column is used.
Cells = list[str | DataError]

_EXCEL_ROWS = 1_048_576
_PADDED = re.compile(r"0+(?:\.(0+))?")


def read_sheets(path: Path) -> dict[str, list[tuple[int, Cells]]]:
    """The filled rows of each visible sheet, with their numbers."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_limit(sum(part.file_size for part in archive.infolist()), MAX_BYTES, "the unpacked file", "bytes")
        # openpyxl warns of every style and extension that it would not write back.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return _filled([sheet for sheet in book.worksheets if sheet.sheet_state == "visible"])
    except DataError, MemoryError, PermissionError:
        raise
    except Exception as error:  # damage surfaces as whatever zipfile, zlib, the XML parser or openpyxl meets first
        raise DataError("it is not a valid .xlsx workbook, or it has a password") from error


def _filled(sheets: list[Any]) -> dict[str, list[tuple[int, Cells]]]:
    filled: dict[str, list[tuple[int, Cells]]] = {sheet.title: [] for sheet in sheets}
    size = 0
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs record too small a range, which would cut the table short
        for number, row in enumerate(sheet.iter_rows(), 1):
            check_limit(number, _EXCEL_ROWS, "a sheet", "rows")
            cells = [_shown(cell) for cell in row]
            # One stored text can fill any number of cells.
            size += sum(len(str(cell)) + 8 for cell in cells)
            check_limit(size, MAX_BYTES, "the unpacked file", "bytes")
            if any(cells):
                filled[sheet.title].append((number, cells))
                check_limit(len(filled[sheet.title]) - 1, MAX_ROWS, "it", "rows")
    return filled


def _shown(cell: Any) -> str | DataError:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return DataError(f"cell {cell.coordinate} holds the error {value!r}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if cell.data_type == "n" and cell.number_format.lower() in ("general", "@"):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if cell.data_type == "n" and (padded := _PADDED.fullmatch(cell.number_format)):
        with localcontext(rounding=ROUND_HALF_UP):
            return f"{Decimal(str(value)):0{len(padded[0]) + (value < 0)}.{len(padded[1] or '')}f}"
    return DataError(f"cell {cell.coordinate} holds a date or a formatted number; format it as text and type it again")
