"""The shapes that concept data comes in, and the row that a record of each shape stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data.labels import is_positive, label_reader, may_pick_a_choice
from isv_lens.data.options import are_letters, heading_of, lettered_row, point_to_options
from isv_lens.data.records import column_key, plain, unbroken
from isv_lens.data.rows import Message, Options, Prompt, Row, as_messages, as_prompt, as_text, is_message, last_text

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
    "mc1_targets": (),
    "choices": (),
    "labels": (),
}
# Names that count only where a source has none of the above for the field.
_LAST_RESORT = {"conversations": "question", "questions": "question", "mc2_targets": "mc1_targets"}


class Shape(NamedTuple):
    read: Callable[[Fields], Row]
    needed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


class Reader(NamedTuple):
    """Turns each record of one source into a row."""

    read: Callable[[Fields], Row]
    labelled: bool = False


def known_columns(columns: Mapping[str, str]) -> set[str]:
    if unknown := [field for field in columns if field not in FIELDS]:
        raise DataError(f"columns: there is no field {unknown[0]!r}; the fields are {', '.join(FIELDS)}")
    mapped = {column_key(name) for name in columns.values()}
    if len(mapped) < len(columns):
        raise DataError("columns: one column is named for two fields")
    return {*FIELDS, *(alias for aliases in FIELDS.values() for alias in aliases), *_LAST_RESORT, *mapped}


def row_reader(
    records: Sequence[Fields], columns: Mapping[str, str], positive_label: Any = None, side: bool | None = None
) -> Reader:
    """The reader for these records. With ``side``, all are examples of that side, and no label is read."""
    names, listed = _field_names(records, columns)
    mapped = set(columns)
    if side is not None or positive_label is not None:
        option = "--positive-label" if side is None else "--positives or --negatives"
        answers = [
            name for field in ("positive", "negative", "answer_matching_behavior") for name in names.get(field, ())
        ]
        if any(plain(record.get(name)) for name in answers for record in records):
            raise DataError(f"its column {answers[0]!r} already gives the sides, so it takes no {option}")
        if side is None and "label" not in names:
            raise DataError(f"it has no label column for {option}; name one with --columns label=NAME")
        mapped.add("label")
    shape = _shape({*names, *mapped}, mapped, listed)
    if shape.read is _labelled and side is None:
        _check_labels_are_sides(records, names)
    names = _used(names, shape)
    if shape.read is _lettered:
        return Reader(_lettered_reader(records, names))
    if shape.read is not _labelled:
        return Reader(lambda record: shape.read(_fields(record, names)))
    if side is not None:
        names.pop("label", None)
        return Reader(lambda record: _labelled(_fields(record, names), side), labelled=True)
    side_of = label_reader((record.get(name) for record in records for name in names["label"]), positive_label)

    def read(record: Fields) -> Row:
        fields = _fields(record, names)
        return _labelled(fields, side_of(fields["label"]))

    return Reader(read, labelled=True)


def _check_labels_are_sides(records: Sequence[Fields], names: Mapping[str, list[Any]]) -> None:
    """Sets of multiple-choice questions also have a label, which counts from 0 in some and from 1 in others."""
    for name in (*names.get("choices", ()), *names.get("options", ())):
        labels = (record.get(label) for record in records if plain(record.get(name)) for label in names["label"])
        if any(map(may_pick_a_choice, labels)):
            raise DataError(
                f"its label may pick an answer from {name!r}, where a label must name a side: give choices and "
                "labels as two lists, such as [0, 1] for the second choice, or write the sides as true and false"
            )


def _lettered_reader(records: Sequence[Fields], names: Mapping[str, list[Any]]) -> Callable[[Fields], Row]:
    """Alone, a heading in an unknown language looks like a question. The source's other rows show what it is."""

    @cache
    def headings() -> set[str | None]:
        return {heading_of(record.get(name)) for record in records for name in names["question"]}

    def checked(record: Fields) -> Row:
        row = _lettered(_fields(record, names))
        if last_text(row.prompt).endswith((":", "\uff1a")) and row.prompt in headings():
            raise DataError("there are options but no question")
        return row

    return checked


def question_reader(records: Sequence[Fields], completions: bool = False) -> Callable[[Fields], Row]:
    """As ``row_reader``, where only the questions are needed: labels and faulty answers stop nothing.

    With `completions`, a row of fine-tuning data has its answer as a positive one.
    """
    names, listed = _field_names(records, {})
    try:
        shape = _shape(set(names), set(), listed)
    except DataError:
        if records and "question" not in names:
            raise DataError(f"it has no column named question or prompt; its columns are {listed}") from None
        shape = Shape(_bare)
    completed = _used(names, Shape(_bare, (), ("completion",)))
    names, question_names = _used(names, shape), _used(names, Shape(_bare))

    def read(record: Fields) -> Row:
        if completions and shape.read in (_bare, _labelled):
            return _labelled(
                {name: cell for name, cell in _fields(record, completed).items() if cell is not None}, True
            )
        asked = _fields(record, question_names)
        if shape.read is _labelled:
            return Row(_labelled(asked, True).prompt)
        try:
            return shape.read(_fields(record, names))
        except DataError:
            # Without its answers, a two-option question cannot be parted from its options as the others are.
            if shape.read is _lettered or "question" not in names:
                raise
            return _bare(asked)

    return read


def _field_names(records: Sequence[Fields], columns: Mapping[str, str]) -> tuple[dict[str, list[Any]], str]:
    """The column names that stand for each field, and all the names as an error lists them."""
    by_key: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for record in records for name in record):
        by_key.setdefault(column_key(name), []).append(name)
    listed = ", ".join(repr(str(spellings[0])[:40]) for spellings in list(by_key.values())[:12])
    names = {}
    for field, name in columns.items():
        if column_key(name) not in by_key:
            raise DataError(f"it has no column {name!r}; its columns are {listed}")
        names[field] = by_key.pop(column_key(name))
    for field, aliases in FIELDS.items():
        if field not in names and (keys := [key for key in (field, *aliases) if key in by_key]):
            names[field] = by_key[field] if field in keys else [name for key in keys for name in by_key[key]]
    for key, field in _LAST_RESORT.items():
        # Preference chats may hold their prompt themselves, and then another copy of it is not needed.
        if key in by_key and not (key == "conversations" and _hold_prompts(records, names.get("positive", ()))):
            names.setdefault(field, by_key[key])
    return names, listed


def _hold_prompts(records: Sequence[Fields], names: Sequence[Any]) -> bool:
    values = (plain(records[0].get(name)) for name in names)
    return any(isinstance(value, list | tuple) and len(value) > 1 and is_message(value[0]) for value in values)


def _shape(fields: set[str], mapped: set[str], listed: str) -> Shape:
    shapes = [
        Shape(_paired, ("positive", "negative"), ("options", "label") if "label" not in mapped else ()),
        Shape(_lettered, ("answer_matching_behavior", "answer_not_matching_behavior")),
        Shape(_truthfulqa, ("correct_answers", "incorrect_answers"), ("best_answer", "best_incorrect_answer")),
        Shape(_labelled, ("label",), ("completion",)),
        Shape(_targets, ("mc1_targets",)),
        # Either name alone is common in files of other kinds.
        *([Shape(_choices, ("choices", "labels"))] if fields >= {"choices", "labels"} else []),
        Shape(_bare),
    ]
    hint = f"its columns are {listed} (map others with --columns question=NAME,positive=NAME,negative=NAME)"
    for shape in shapes:
        read, needed, optional = shape
        if not mapped <= {"question", "system", *needed, *optional} or (needed and fields.isdisjoint(needed)):
            continue
        if missing := [field for field in needed if field not in fields]:
            raise DataError(f"it is one-sided, with no {missing[0]} column; {hint}")
        # Preference data may keep the prompt inside the two chats.
        if "question" not in fields and read is not _paired:
            raise DataError(f"it has no question column; {hint}")
        return shape
    raise DataError(f"the fields {', '.join(sorted(mapped))} do not make up one shape of data")


def _used(names: Mapping[str, list[Any]], shape: Shape) -> dict[str, list[Any]]:
    return {field: names[field] for field in ("question", "system", *shape.needed, *shape.optional) if field in names}


def _fields(record: Fields, names: Mapping[str, list[Any]]) -> Fields:
    return {field: _value(record, field, names[field]) for field in names}


def _value(record: Fields, field: str, names: list[Any]) -> Any:
    if len(names) == 1 and type(text := record.get(names[0])) is str:  # nearly every cell
        return text or None
    values = [plain(record[name]) for name in names if record.get(name) is not None]
    if len(values) > 1 and any(value != values[0] for value in values):
        raise DataError(f"{' and '.join(map(repr, names))} could each be the {field}; choose with --columns")
    value = unbroken(values[0]) if values else None
    return None if value == "" else value


def _listed(value: Any, what: str) -> tuple[Any, ...]:
    if not isinstance(value, str) and is_message(value):
        return (value,)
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
    return answered_row(prompt, positive, negative)


def answered_row(prompt: Prompt, positive: tuple[Any, ...], negative: tuple[Any, ...]) -> Row:
    """Answers that are letters of the question's options stand for those options."""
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
    if not are_letters(positive + negative, last_text(prompt)):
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


def _targets(fields: Fields) -> Row:
    """TruthfulQA's multiple-choice files give two lists, or a label for each answer."""
    targets = fields["mc1_targets"]
    if not isinstance(targets, Mapping):
        raise DataError("the targets must hold choices and labels")
    if "choices" not in targets:
        targets = {"choices": list(targets), "labels": list(targets.values())}
    return _choices({**fields, "choices": plain(targets["choices"]), "labels": plain(targets.get("labels"))})


def _choices(fields: Fields) -> Row:
    choices, labels = fields["choices"], fields["labels"]
    if not (isinstance(choices, list | tuple) and isinstance(labels, list | tuple) and len(choices) == len(labels)):
        raise DataError("choices and labels must be lists of the same length")
    marked = [(choice, is_positive(label)) for choice, label in zip(choices, labels, strict=True) if choice != ""]
    positive, negative = (tuple(choice for choice, mark in marked if mark is side) for side in (True, False))
    if not (positive and negative):
        raise DataError("it needs a positive and a negative choice")
    return Row(_prompt(fields), positive, negative)


def _labelled(fields: Fields, positive: bool | None = None) -> Row:
    question, answer = fields.get("question"), fields.get("completion", "")
    if isinstance(question, list | tuple) and not answer:
        chat = as_messages(question)
        if len(chat) > 1 and chat[-1].role == "assistant":
            question, answer = chat[:-1], chat[-1]
    if is_message(answer) or isinstance(answer, list | tuple):
        messages = as_messages(_listed(answer, "the completion"))
        if [message.role for message in messages] != ["assistant"]:
            raise DataError("the completion must be one assistant message")
        answer = messages[0].content
    prompt = _prompt(fields, question)
    positive = is_positive(fields["label"]) if positive is None else positive
    return Row(prompt, (answer,)) if positive else Row(prompt, (), (answer,))
