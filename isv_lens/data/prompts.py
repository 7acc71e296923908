"""Prompts and plain texts, from whatever holds them."""

from collections.abc import Mapping
from typing import Any

from isv_lens.data.reading import naming, source_name
from isv_lens.data.records import plain, read_records, unbroken
from isv_lens.data.rows import Prompt, Row, as_chat, as_prompt
from isv_lens.data.shapes import known_columns, question_reader


def read_asked(source: Any, completions: bool = False) -> list[Row | Prompt]:
    """One item for each row of the source, in order. None is left out, so that results line up with the rows.

    A string is a prompt here, and a file is given as a Path.
    """
    if isinstance(source, str):
        return [as_prompt(source)]
    with naming(source_name(source)):
        records = read_records(source, known_columns({}))
        named = [value for _, value in records if isinstance(value, Mapping)]
        read, asked = question_reader(named, completions), list[Row | Prompt]()
        for place, value in records:
            with naming(place):
                item = read(value) if isinstance(value, Mapping) else unbroken(value)
                asked.append(item if isinstance(item, Row) else as_prompt(plain(item)))
    return asked


def as_prompts(source: Any) -> list[Prompt]:
    """The prompt of each row of a DataFrame, a Dataset, a Series, a list or a Path; or one question or chat."""
    return [item.prompt if isinstance(item, Row) else item for item in read_asked(source)]


def as_texts(source: Any) -> list[str]:
    """The same as plain texts: a chat is its messages' contents, joined by spaces."""
    return [" ".join(text for _, text in as_chat(prompt)) for prompt in as_prompts(source)]


def read_lines(path: Any) -> list[str]:
    """The lines of a UTF-8 text file that are not blank, as they are, whatever the file's name ends in."""
    with naming(source_name(path)):
        return [line for _, line in read_records(path, (), as_lines=True)]
