"""Concepts: reading them, splitting them, and the texts that a model is shown. Needs no model."""

from isv_lens.data.concept import Concept, load_concept
from isv_lens.data.prompts import as_prompts, as_texts, read_lines
from isv_lens.data.reading import LeftOut, LeftOutWarning, Rows, load_rows, save_rows
from isv_lens.data.rows import Message, Options, Prompt, Row, as_prompt, stem_of
from isv_lens.data.texts import Example, Setting, examples, questions

__all__ = [
    "Concept",
    "Example",
    "LeftOut",
    "LeftOutWarning",
    "Message",
    "Options",
    "Prompt",
    "Row",
    "Rows",
    "Setting",
    "as_prompt",
    "as_prompts",
    "as_texts",
    "examples",
    "load_concept",
    "load_rows",
    "questions",
    "read_lines",
    "save_rows",
    "stem_of",
]
