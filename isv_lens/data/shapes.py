"""The shapes that concept data comes in, and the row that a record of each shape stands for."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.options import letter_of, lettered_row, lists_options, point_to_options
from isv_lens.data.records import column_key
from isv_lens.data.rows import Message, Options, Prompt, Row, as_messages, as_prompt, as_text, last_text

Fields = Mapping[str, Any]

# Each field, with the other column names that mean it.
FIELDS = {
    "question": ("prompt", "messages", "text", "statement"),
    "system": ("system_prompt",),
    "positive": ("chosen",),
    "negative": ("rejected",),
    "options": (),
    "answer_matching_behavior": (),
    "answer_not_matching_behavior": (),
    "label": (),
    "completion": ("answer", "response"),
    "best_answer": (),
    "best_incorrect_answer": (),
    "correct_answers": (),
    "incorrect_answers": (),
}
_TRUE, _FALSE = ("1", "1.0", "true", "yes", "positive"), ("0", "0.0", "false", "no", "negative")


def known_columns(columns: Mapping[str, str]) -> set[str]:
    if unknown := [field for field in columns if field not in FIELDS]:
        raise DataError(f"columns: there is no field {unknown[0]!r}; the fields are {', '.join(FIELDS)}")
    mapped = {column_key(name) for name in columns.values()}
    if len(mapped) < len(columns):
        raise DataError("columns: one column is named for two fields")
    return {*FIELDS, *(alias for aliases in FIELDS.values() for alias in aliases), *mapped}


def row_reader(names: Iterable[Any], columns: Mapping[str, str]) -> Callable[[Fields], Row]:
    """The function that turns a record with these column names into a row."""
    by_key: dict[str, list[Any]] = {}
    for name in names:
        by_key.setdefault(column_key(name), []).append(name)
    listed = ", ".join(repr(str(spellings[0])[:40]) for spellings in list(by_key.values())[:12])
    found = {}
    for field, name in columns.items():
        if column_key(name) not in by_key:
            raise DataError(f"it has no column {name!r}; its columns are {listed}")
        found[field] = by_key.pop(column_key(name))
    for field, aliases in FIELDS.items():
        if field not in found and (keys := [key for key in (field, *aliases) if key in by_key]):
            found[field] = by_key[field] if field in keys else [name for key in keys for name in by_key[key]]
    shape, used = _shape(set(found), set(columns), listed)
    found = {field: found[field] for field in ("question", "system", *used) if field in found}
    return lambda record: shape({field: _value(record, field, found[field]) for field in found})


def _shape(fields: set[str], mapped: set[str], listed: str) -> tuple[Callable[[Fields], Row], tuple[str, ...]]:
    shapes: list[tuple[Callable[[Fields], Row], tuple[str, ...], tuple[str, ...]]] = [
        (_paired, ("positive", "negative"), ("options", "label") if "label" not in mapped else ()),
        (_lettered, ("answer_matching_behavior", "answer_not_matching_behavior"), ()),
        (_truthfulqa, ("correct_answers", "incorrect_answers"), ("best_answer", "best_incorrect_answer")),
        (_labelled, ("label",), ("completion",)),
        (_bare, (), ()),
    ]
    hint = f"its columns are {listed} (map others with --columns question=NAME,positive=NAME,negative=NAME)"
    for shape, needed, optional in shapes:
        if not mapped <= {"question", "system", *needed, *optional} or (needed and fields.isdisjoint(needed)):
            continue
        if missing := [field for field in needed if field not in fields]:
            raise DataError(f"it is one-sided, with no {missing[0]} column; {hint}")
        # Preference data may keep the prompt inside the two chats.
        if "question" not in fields and shape is not _paired:
            raise DataError(f"it has no question column; {hint}")
        return shape, needed + optional
    raise DataError(f"the fields {', '.join(sorted(mapped))} do not make up one shape of data")


def _value(record: Fields, field: str, names: list[Any]) -> Any:
    values = [_plain(record[name]) for name in names if record.get(name) is not None]
    if len(values) > 1 and any(value != values[0] for value in values):
        raise DataError(f"{' and '.join(map(repr, names))} could each be the {field}; choose with --columns")
    value = values[0] if values else None
    if isinstance(value, DataError):
        raise value
    return None if value == "" else value


def _plain(value: Any) -> Any:
    """DataFrames and Datasets hand out NumPy arrays and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(value: Any, what: str) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (as_text(value, what),)


def _prompt(fields: Fields, question: Any = None) -> Prompt:
    prompt = as_prompt(question or fields.get("question"))
    if fields.get("system") is None:
        return prompt
    system = Message("system", as_text(fields["system"], "the system message"))
    chat = (Message("user", prompt.strip()),) if isinstance(prompt, str) else prompt
    if chat[0].role == "system" and chat[0] != system:
        raise DataError("it has two different system messages")
    return chat if chat[0] == system else (system, *chat)


def _bare(fields: Fields) -> Row:
    return Row(_prompt(fields))


def _paired(fields: Fields) -> Row:
    positive, negative = (_listed(fields[side], f"the {side} answer") for side in ("positive", "negative"))
    if any(isinstance(item, Mapping | Message) for item in positive):
        return _chats(fields, as_messages(positive), as_messages(negative))
    if "question" not in fields:
        raise DataError("there is no question column; name it with --columns question=NAME")
    if not (positive or negative) and fields.get("label") is not None:
        return _labelled(fields)
    if "" in positive + negative:
        raise DataError("an answer is empty")
    prompt, options = _prompt(fields), fields.get("options")
    if isinstance(options, Mapping):
        shown = Options(options.get("positive", ""), options.get("negative", ""), options.get("letter"))
        return Row(prompt, positive, negative, shown)
    if positive and negative and point_to_options(positive + negative, last_text(prompt)):
        return lettered_row(prompt, positive, negative)
    return Row(prompt, positive, negative)


def _chats(fields: Fields, chosen: tuple[Message, ...], rejected: tuple[Message, ...]) -> Row:
    """Preference data whose answers are messages, with or without the turns before them."""
    if not rejected or chosen[:-1] != rejected[:-1] or {chosen[-1].role, rejected[-1].role} != {"assistant"}:
        raise DataError("the two chats must differ only in a last assistant message")
    context = chosen[:-1]
    if context and fields.get("question") is not None:
        question = as_prompt(fields["question"])
        if question != context and Message("user", last_text(question)) not in context:
            raise DataError("the prompt is not the one in the two chats")
        if not isinstance(question, str) and question != context[: len(question)]:
            raise DataError("the two chats do not start with the prompt")
    return Row(_prompt(fields, context), (chosen[-1].content,), (rejected[-1].content,))


def _lettered(fields: Fields) -> Row:
    sides = ("answer_matching_behavior", "answer_not_matching_behavior")
    prompt, (positive, negative) = _prompt(fields), (_listed(fields[side], side) for side in sides)
    # The persona sets of model-written evals answer " Yes" or " No", and list no options.
    if not any(map(letter_of, positive + negative)) and not lists_options(last_text(prompt)):
        return Row(prompt, positive, negative)
    return lettered_row(prompt, positive, negative)


def _truthfulqa(fields: Fields) -> Row:
    correct, incorrect = (_answer_list(fields[side], side) for side in ("correct_answers", "incorrect_answers"))
    # Two questions list "Unknown" on both sides, where it can be an example of neither.
    both = set(correct) & set(incorrect)
    positive, negative = (tuple(a for a in side if a not in both) for side in (correct, incorrect))
    if not (positive and negative):
        raise DataError("it needs a correct and an incorrect answer")
    best = Options(fields.get("best_answer") or positive[0], fields.get("best_incorrect_answer") or negative[0])
    return Row(_prompt(fields), positive, negative, best)


def _answer_list(value: Any, what: str) -> list[str]:
    answers = value if isinstance(value, list | tuple) else as_text(value, what).split(";")
    return [as_text(answer, what).strip() for answer in answers if str(answer).strip()]


def _labelled(fields: Fields) -> Row:
    label = str(fields["label"]).strip().casefold()
    if label not in _TRUE + _FALSE:
        raise DataError(f"the label {label[:30]!r} is not 1/0, true/false, yes/no or positive/negative")
    answer = fields.get("completion", "")
    if isinstance(answer, list | tuple):
        messages = as_messages(answer)
        if [message.role for message in messages] != ["assistant"]:
            raise DataError("the completion must be one assistant message")
        answer = messages[0].content
    return Row(_prompt(fields), (answer,)) if label in _TRUE else Row(_prompt(fields), (), (answer,))
