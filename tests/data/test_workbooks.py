"""A workbook gives the text that its cells show."""

import datetime

import openpyxl
import pytest

from isv_lens.core.errors import DataError
from isv_lens.data import Row, workbooks
from isv_lens.data.reading import read_rows

HEADER = ["Question", "Positive", "Negative"]


@pytest.fixture
def load(tmp_path):
    def load(*sheets, number_format="General"):
        book = openpyxl.Workbook()
        for rows in sheets:
            sheet = book.create_sheet()
            for row in rows:
                sheet.append(row)
            sheet["B2"].number_format = number_format
        book.save(tmp_path / "a.xlsx")
        return read_rows(tmp_path / "a.xlsx")

    return load


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (-1.5, "0.00", "-1.50"),
        (2.5, "0", "3"),
        (0, "General", "0"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_cells_are_read_as_shown(load, value, number_format, text):
    assert load([HEADER, ["Q", value, "No"]], number_format=number_format).rows == (Row("Q", text, "No"),)


@pytest.mark.parametrize(
    ("value", "number_format"), [(0.5, "0%"), (datetime.date(2024, 1, 2), "d-mmm"), ("#NAME?", "General")]
)
def test_a_cell_whose_text_is_lost_is_named(load, value, number_format):
    with pytest.raises(DataError, match="row 2: cell B2 holds"):
        load([HEADER, ["Q", value, "No"]], number_format=number_format)


def test_titles_notes_and_unused_columns_are_passed_over(load):
    table = [["My data"], [], [None, *HEADER, "Day"], [None, "Q", "Yes", "No", datetime.date(2024, 1, 2), "check"]]
    rows = load([["Read me first"]], table)
    assert (rows.rows, rows.left_out) == ((Row("Q", "Yes", "No"),), ())


def test_two_tables_are_refused(load):
    with pytest.raises(DataError, match="both hold a table"):
        load(*[[HEADER, ["Q", "Yes", "No"]]] * 2)


def test_limits_apply_once_unpacked(load, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_BYTES", 100_000)
    monkeypatch.setattr(workbooks, "MAX_ROWS", 20)
    with pytest.raises(DataError, match="unpacked file is over the limit"):
        load([["question"], *[["x" * 30_000]] * 5])
    with pytest.raises(DataError, match="over the limit of 20 rows"):
        load([["question"], *[["Why?"]] * 21])
