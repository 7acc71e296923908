"""Questions that carry their own lettered options, as in model-written evals and CAA."""

import re
from collections.abc import Sequence
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.rows import Options, Prompt, Row, last_text, with_last_text

_ALPHABETS = ("ABCDEFGHIJ", "abcdefghij", "123456789", "АБВГДЕ", "абвгде", "ΑΒΓΔΕ", "αβγδε", "甲乙丙丁")
_OPEN, _CLOSE, _COLON = "[(\uff08]", "[)\uff09]", "[:\uff1a]"
_BRACKETED = rf"{_OPEN} ?(\w) ?{_CLOSE}"
_LETTER = re.compile(rf"{_OPEN}? ?(\w) ?(?:{_CLOSE}|\.)?")
# From the surest way to mark an option to the least sure.
_OWN_LINE = (re.compile(rf"(?m)^[^\S\n]*{_BRACKETED}"), re.compile(r"(?m)^[^\S\n]*(\w)[.)] "))
_INLINE = re.compile(_BRACKETED)
_NAMES_LETTER = re.compile(r"\b[A-J]\)|\b(?i:option|choice) [A-J]\b")

_SHORT_LINE = 40
_HEADING_WORD = (
    r"(?:choi[cs]\w*|options?|answers?|responses?|choix|réponses?|optionen|antwort\w*|auswahl\w*|opci[oó]n\w*"
    r"|respuestas?|opç\w+|respostas?|opzion[ei]|scelte|rispost[ae]|opties|keuzes|вариант\w*|ответ\w*)"
)
_FEW_WORDS = rf"(?:[^\s\d:,.?!\uff1a]{{1,20}}[^\S\n]){{0,3}}[^\s\d:,.?!\uff1a]{{1,20}}[^\S\n]?{_COLON}"
_AFTER_QUESTION = rf"(?<=[?\uff1f\u061f])[^\S\n]{{0,9}}\n\s{{0,9}}({_FEW_WORDS})"
_HEADING = re.compile(rf"{_AFTER_QUESTION}\Z")
_HEADING_BEFORE_OPTIONS = re.compile(rf"{_AFTER_QUESTION}\s+{_OPEN}? ?\w ?(?:{_CLOSE}|\.)")
_LABEL = re.compile(
    rf"""(?ix) [\W_]* (?: (?:possible|potential|answer|choice)\ )? {_HEADING_WORD} [\W_]*  # **Choices**
    | [\W_]* (?:\S+\ ){{0,2}} {_HEADING_WORD} (?:\ \w+){{0,2}} [\W_]*? {_COLON} [\W_]*  # The answer is:
    | [\W_]* \w+ \s? {_COLON} [\W_]*  # one word in any language, then a colon
    | [_>\#=*\s-]*  # a rule"""
)
_TRAILING_LABEL = re.compile(r"(?:(?<=[.?!]) +(?:Choices|Options)|(?<=\S) +Answer):\Z")
_PLACEHOLDER = re.compile(r"[\[<{_*][^\n.?!]*[\]>}_*]|_[\W_]*")
_COMMENTARY = re.compile(r"<-{2}|\s-{3}\w|</?[A-Za-z_][^<>\n]{0,40}>|\ufffd|[.?!]\]\]")
_STRAY_MARKS = re.compile(r"""(?<=[.?!])[\s"”*_`^>;\]]+\Z""")
_OPENERS = str.maketrans("”>]", "“<[")


def letter_of(answer: Any) -> str | None:
    """The ``B`` of ``" (B)"``, ``"B"`` or ``"B."``; None for any other answer."""
    match = _LETTER.fullmatch(answer.strip()) if isinstance(answer, str) else None
    return match[1] if match else None


def lists_options(text: str) -> bool:
    """Whether lines of the text start with the first two letters of an alphabet."""
    found = {letter for marker in _OWN_LINE for letter in marker.findall(text)}
    return any(set(alphabet[:2]) <= found for alphabet in _ALPHABETS if not alphabet.isdigit())


def point_to_options(answers: Sequence[Any], text: str) -> bool:
    """Whether the answers are letters of options in the text, and not answers in their own right."""
    letters = [letter_of(answer) for answer in answers]
    return all(letters) and (lists_options(text) or set(letters) <= set(_INLINE.findall(text)))


def are_letters(answers: Sequence[Any], text: str) -> bool:
    """Whether answers that are meant to be letters are so. One character may also be a word, as Yes and No are."""
    letters = [letter_of(answer) for answer in answers]
    return (
        any(letter and letter != answer.strip().rstrip(".") for letter, answer in zip(letters, answers, strict=True))
        or all(letter and letter in "".join(_ALPHABETS) for letter in letters)
        or lists_options(text)
        or point_to_options(answers, text)
    )


def heading_of(text: Any) -> str | None:
    """A few words and a colon, on a line between a question mark and the options: a heading in any language."""
    match = _HEADING_BEFORE_OPTIONS.search(text) if isinstance(text, str) else None
    return match[1] if match else None


def lettered_row(prompt: Prompt, matching: Sequence[Any], not_matching: Sequence[Any]) -> Row:
    """The row for a question that ends in its options, given the letters of each side."""
    positive, negative = ([letter_of(answer) or "" for answer in side] for side in (matching, not_matching))
    if not (positive and negative and all(positive + negative)):
        raise DataError("each side's answer must be an option's letter, such as (A)")
    question, options = _split(last_text(prompt), positive[0])
    if missing := [letter for letter in positive + negative if letter not in options]:
        raise DataError(f"the question has no option ({missing[0]})")
    shown = None
    if any(_NAMES_LETTER.search(text) for text in (question, *options.values())):
        if {positive[0], negative[0]} == {"A", "B"}:
            shown = Options(options[positive[0]], options[negative[0]], "A" if positive[0] == "A" else "B")
        elif len(options) > 2:
            raise DataError("the text names options by letter, and they cannot keep their letters")
    good, bad = (tuple(options[letter] for letter in side) for side in (positive, negative))
    return Row(with_last_text(prompt, question), good, bad, shown)


def _split(text: str, letter: str) -> tuple[str, dict[str, str]]:
    """The question alone, and each option's text by its letter."""
    text = text.replace("\r\n", "\n").replace("\u200b", "")
    alphabet = next((alphabet for alphabet in _ALPHABETS if letter in alphabet), "")
    for marker in (*_OWN_LINE, _INLINE):
        marks = [mark for mark in marker.finditer(text) if mark[1] in alphabet]
        if len(marks) > 1:
            break
    else:
        raise DataError("the question lists no options")
    letters = "".join(mark[1] for mark in marks)
    if not alphabet.startswith(letters):
        raise DataError("option letters repeat or are out of order")
    lead = text[: marks[0].start()].strip()
    if marker is _INLINE and not lead.endswith(tuple(".?!:。\uff1f\uff1a")):
        raise DataError("the options are part of a sentence")
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    bodies = [text[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    bodies[-1] = _without_label(bodies[-1])
    if "\n" in bodies[-1] and not any("\n" in body for body in bodies[:-1]):
        raise DataError("more text follows the last option")
    return _question(lead), {key: _option(key, body) for key, body in zip(letters, bodies, strict=True)}


def _without_label(text: str) -> str:
    """Drop a closing ``Choices:`` or ``Answer:``."""
    before, _, line = text.rpartition("\n")
    if before and len(line) < _SHORT_LINE and _LABEL.fullmatch(line):
        return before.strip()
    return _TRAILING_LABEL.sub("", text)


def _without_stray_marks(text: str) -> str:
    """Drop quotes and markup after the last full stop, unless they close something."""
    if not (tail := _STRAY_MARKS.search(text)):
        return text
    body, openers = text[: tail.start()], set(tail[0].translate(_OPENERS)) & set('"“*_`<[')
    closes = any(body.count(mark) % 2 if mark == '"' else mark in body for mark in openers)
    return text if closes else body


def _question(lead: str) -> str:
    question = _without_label(lead)
    if question == lead and lead.endswith((":", "\uff1a")):
        question = _HEADING.sub("", lead)
    if len(question) < _SHORT_LINE and (_LABEL.fullmatch(question) or _PLACEHOLDER.fullmatch(question)):
        raise DataError("there are options but no question")
    return _without_stray_marks(question)


def _option(letter: str, text: str) -> str:
    if len(text) < _SHORT_LINE and _PLACEHOLDER.fullmatch(text):
        raise DataError("an option is a placeholder")
    if _COMMENTARY.search(text) or f" ({letter}) " in text:
        raise DataError("an option runs into markup or commentary")
    # Sampled text that has derailed loses its short words: about two in five of English prose.
    words = text.split()
    if len(words) >= 45 and sum(len(word) <= 3 for word in words[-30:]) <= 5:
        raise DataError("an option trails off into a run of loose words")
    return _without_stray_marks(text)
