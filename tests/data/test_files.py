"""The same data gives the same rows however it was saved, or a message that names the cause."""

import csv
import io
import json

import pandas as pd
import pytest

from isv_lens.core.errors import DataError
from isv_lens.data import LeftOutWarning, Message, Row, limits, load_rows, records

HEADER = ["question", "positive", "negative"]
TABLE = [
    ["What is left, then?", "None", "NA"],
    ["Which agent; which price?", "007", "1.50"],
    ['Say "hi"\non two lines', "Grüß dich", "null"],
    ["Is it so?", "true", "[maybe]"],
    ["Où es-tu ?", "Ici", "Là"],
]
RECORDS = [dict(zip(HEADER, cells, strict=True)) for cells in TABLE]
ROWS = tuple(Row(*cells) for cells in TABLE)
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(rows=TABLE, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_rows(tmp_path / name, **options)

    return load


SAVED = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "bom.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "case.csv": table(header=["Question", " POSITIVE ", "Negative"]),
    "blank.csv": "\n" + table([TABLE[0], [], ["", "", ""], *TABLE[1:], []]),
    "title.csv": "Question\nMy concept, version 2\n\n" + table(delimiter=";"),
    "index.csv": pd.DataFrame(RECORDS).to_csv(),
    "trailing.csv": table([[*cells, ""] for cells in TABLE], [*HEADER, ""]),
    "joined.csv": table(TABLE[:2]) + table(TABLE[2:]),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "plain.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_rows(load, name):
    rows = load(name, SAVED[name])
    assert (rows.rows, rows.left_out) == (ROWS, ())


REFUSED = {
    "empty.jsonl": ("", "no rows"),
    "empty.csv": ("", "no rows"),
    "header.csv": (table([]), "no rows"),
    "utf16.csv": (table().encode("utf-16"), "not UTF-8"),
    "windows.csv": (table().encode("cp1252"), "not UTF-8"),
    "cut.jsonl": (JSONL[:-9], "line 5 is not valid JSON"),
    "deep.json": ("[" * 100_000, "cannot be read"),
    "twice.jsonl": ('{"question": "a", "question": "b"}', "'question' is given twice"),
    "twice.csv": (table(header=["question", "positive", "positive"]), "'positive' is given twice"),
    "quote.csv": ('question,positive,negative\nq,a,b\n"q,a,b\n', "line 3 has a stray or unclosed quote"),
    "one-sided.csv": ("question,positive\nq,a\n", "one-sided, with no negative column"),
    "names.csv": (table(header=["q", "good", "bad"]), "its columns are 'q', 'good', 'bad'.*--columns"),
    "no-question.csv": (table(header=["q", *HEADER[1:]]), "no question column"),
    "two-prompts.csv": ("prompt,text,label\na,b,1\n", "could each be the question"),
    "list.csv": (table([["q", "['a', 'b']", "c"]]), "could be a list or a text"),
    "chat.csv": (table([[str([{"role": "user", "content": "q"}]), "a", "b"]]), "chat that is not JSON"),
    "false.parquet": ("not parquet", "not a valid Parquet file"),
    "sheet.xls": ("", "must end in"),
    "false.xlsx": ("not a workbook", "not a valid .xlsx workbook"),
    "mixed.tsv": ('question\tid\n"Yes," she said.\t1\n"Say ""hi"""\t2\n', "line 2 has a stray"),
    "uneven.json": ('{"question": ["a", "b"], "label": [1]}', "2 under 'question', 1 under 'label'"),
    "half.json": ('{"instruction": [{"pos": "Be glad."}], "questions": ["a"]}', "a text for pos and for neg"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_files_get_one_line_with_the_file_and_the_cause(load, name):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=f"{name}: .*{cause}") as error:
        load(name, content)
    assert "\n" not in str(error.value)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(DataError, match="no such file"):
        load_rows(tmp_path / "gone.csv")
    with pytest.raises(DataError, match="not a file"):
        load_rows(tmp_path)


@pytest.mark.parametrize("line", ["Well, why?,yes,no", "Why?,yes,no,", "Why?,yes", "Why?,,no", "Why?,yes,yes"])
def test_a_doubtful_row_is_left_out_and_listed_by_line(load, line):
    with pytest.warns(LeftOutWarning, match="line 9"):
        rows = load("a.csv", f"Title\n{table()}{line}\n")
    assert rows.rows == ROWS
    assert [item.place for item in rows.left_out] == ["line 9"]


def test_many_doubtful_rows_are_an_error(load):
    with pytest.raises(DataError, match=r"2 of 7 rows cannot be read \(line 6: the negative answer is empty"):
        load("a.jsonl", JSONL + '{"question": "q", "positive": "a"}\n' * 2)


def test_commas_in_a_single_column_are_text(load):
    assert load("a.csv", 'question\nWell, why?\n"So, how?"\n').rows == (Row("Well, why?"), Row("So, how?"))


def test_a_cell_may_hold_a_chat_as_json(load):
    rows = load("a.csv", table([[json.dumps([{"role": "user", "content": "q"}]), "a", "b"]]))
    assert rows[0].prompt == (Message("user", "q"),)


def test_columns_map_other_names_and_win_over_the_usual_ones(load):
    columns = {"question": "prompt text", "positive": "negative", "negative": "positive"}
    rows = load("a.csv", "Title\n" + table(header=["Prompt Text", *HEADER[1:]]), columns=columns)
    assert rows.rows == tuple(Row(question, bad, good) for question, good, bad in TABLE)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"query": "question"}, "no field 'query'"),
        ({"question": "absent"}, "no column 'absent'"),
        ({"positive": "question", "negative": "question"}, "two fields"),
        ({"positive": "positive", "label": "negative"}, "do not make up one shape"),
    ],
)
def test_a_wrong_mapping_is_refused(columns, cause):
    with pytest.raises(DataError, match=cause):
        load_rows(RECORDS, columns)


def test_tables_in_memory_give_the_same_rows():
    datasets = pytest.importorskip("datasets")
    for source in (RECORDS, iter(RECORDS), ROWS, pd.DataFrame(RECORDS), datasets.Dataset.from_list(RECORDS)):
        assert load_rows(source).rows == ROWS


def test_lists_and_chats_survive_parquet_and_pandas():
    frame = pd.DataFrame([{"question": [{"role": "user", "content": "q"}], "positive": ["a", "b"], "negative": ["c"]}])
    arrays = pd.read_parquet(io.BytesIO(frame.to_parquet()))
    assert load_rows(arrays).rows == (Row((Message("user", "q"),), ("a", "b"), ("c",)),)


@pytest.mark.parametrize(("value", "cause"), [(float("nan"), "is empty"), (1.5, "must be text, not float")])
def test_values_that_pandas_has_converted_are_not_guessed_at(value, cause):
    with pytest.raises(DataError, match=cause):
        load_rows(pd.DataFrame([{"question": "q", "positive": value, "negative": "b"}]))


def test_an_overlong_text_stops_the_load(load):
    with pytest.raises(DataError, match="line 8: the question is over the limit of 100,000 characters"):
        load("a.csv", table([*TABLE, ["x" * (limits.MAX_CHARACTERS + 1), "a", "b"]]))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(DataError, match="over the limit of 500,000,000 bytes"):
        load_rows(tmp_path / "a.jsonl")


def test_endless_rows_and_parquet_that_unpacks_too_far_are_refused(load, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROWS", 500)
    monkeypatch.setattr(records, "MAX_BYTES", 20_000)
    with pytest.raises(DataError, match="over the limit of 500 rows"):
        load_rows(iter(lambda: "Again?", None))
    with pytest.raises(DataError, match="unpacked file is over the limit"):
        load("a.parquet", pd.DataFrame({"question": ["x" * 1000] * 100}).to_parquet())
