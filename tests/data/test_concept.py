"""Splits, the round trip, and what each setting shows."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from isv_lens.core.errors import DataError
from isv_lens.data import Message, Options, Row, examples, load_concept, load_rows, questions, save_rows, stem_of
from isv_lens.data.confounds import confounds


def paired(count, start=0):
    return [Row(f"Question {i}?", f"Yes {i}", f"No {i}") for i in range(start, start + count)]


def labelled(positive, negative):
    return [Row(f"Good {i}", "") for i in range(positive)] + [Row(f"Bad {i}", (), "") for i in range(negative)]


texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12).filter(str.strip)
texts |= st.sampled_from(["None", "NA", "007", "1.50", '["a"]', "a\r\nb", "A", "(B)"])
prompts = texts | st.tuples(st.builds(Message, st.just("system"), texts), st.builds(Message, st.just("user"), texts))


@st.composite
def any_row(draw):
    answers = draw(st.lists(texts, max_size=4, unique_by=str.strip))
    cut = draw(st.integers(0, len(answers)))
    if not answers and draw(st.booleans()):
        answers, cut = [""], draw(st.integers(0, 1))
    letter = draw(st.sampled_from(["A", "B", None]))
    options = Options("Up", "Down", letter) if 0 < cut < len(answers) and draw(st.booleans()) else None
    return Row(draw(prompts), answers[:cut], answers[cut:], options)


@st.composite
def rows_with_repeats(draw):
    count = draw(st.integers(40, 90))
    repeats = draw(st.lists(st.integers(0, count - 1), max_size=12))
    return paired(count) + [Row(f"QUESTION  {i}", "Surely", "Hardly") for i in repeats]


@given(st.lists(any_row(), min_size=1, max_size=4))
def test_saved_rows_read_back_unchanged(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    save_rows(rows, path)
    assert list(load_rows(path)) == rows


@given(rows_with_repeats())
def test_a_saved_concept_reads_back_unchanged(tmp_path_factory, rows):
    concept, folder = load_concept(rows), tmp_path_factory.mktemp("concept")
    for name, split in concept.splits.items():
        save_rows(split, folder / f"{name}.jsonl")
    again = load_concept(**{name: folder / f"{name}.jsonl" for name in concept.splits})
    assert (again.splits, again.digest, again.name) == (concept.splits, concept.digest, folder.name)


@given(rows_with_repeats(), st.randoms(), st.integers(0, 9))
def test_splits_are_disjoint_complete_and_free_of_row_order(rows, random, seed):
    concept = load_concept(rows, seed=seed)
    assert load_concept(random.sample(rows, len(rows)), seed=seed) == concept
    assert Counter(concept.train + concept.validation + concept.test) == Counter(rows)
    numbers = [{row.prompt.split()[1].rstrip("?") for row in split} for split in concept.splits.values()]
    assert sum(map(len, numbers)) == len(set.union(*numbers))


@given(st.integers(0, 30), st.integers(0, 6), st.randoms())
def test_letters_are_balanced_right_and_free_of_row_order(free, pinned, random):
    assume(free >= pinned)
    fixed = [replace(row, options=Options(*row.positive, *row.negative, "B")) for row in paired(pinned, free)]
    rows = paired(free) + fixed
    found = examples(rows, "choice")
    letters = Counter(example.answer for example in found if example.positive)
    assert abs(letters["(A"] - letters["(B"]) <= 1
    for example in found:
        row = rows[example.row]
        assert f"{example.answer}) {(row.positive if example.positive else row.negative)[0]}" in example.prompt
        assert not row.options or (example.answer == "(B") == example.positive
        assert stem_of(example.prompt) == example.stem
    assert set(questions(random.sample(rows, len(rows)), "choice")) == {example.prompt for example in found}


@pytest.mark.parametrize(("count", "sizes"), [(12, [4, 4, 4]), (100, [32, 34, 34]), (1000, [150, 425, 425])])
def test_default_sizes(count, sizes):
    assert [len(split) for split in load_concept(paired(count)).splits.values()] == sizes


def test_any_stretch_of_labelled_validation_holds_both_labels_in_proportion():
    first = load_concept(labelled(50, 150)).validation[:20]
    assert sum(bool(row.positive) for row in first) == 5


def test_the_digest_follows_the_seed_and_ignores_test():
    assert load_concept(paired(40)).digest != load_concept(paired(40), seed=1).digest
    own = {"train": paired(4), "validation": paired(4, 4)[::-1]}
    assert load_concept(**own, test=paired(4, 8)).digest == load_concept(**own).digest
    assert list(load_concept(**own).validation) == own["validation"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": []}, "no rows"),
        ({"source": paired(11)}, "too few rows"),
        ({"source": paired(1) * 50}, "too few rows"),
        ({"source": labelled(30, 0)}, "one-sided: it has no negative"),
        ({"source": ["Why?", "How?"]}, "no answers.*--columns"),
        ({"source": [*paired(30), Row("Why?")]}, "1 of the rows have no answers"),
        ({"source": paired(30) + labelled(9, 9)}, "use one kind"),
        ({"source": labelled(30, 0) + [Row(f"Good {i}", (), "") for i in range(30)]}, "both labels"),
        ({"source": "myopa"}, "neither a file nor a known concept"),
        ({"source": "optimism", "columns": {"question": "q"}}, "your own data"),
        ({"source": {"train": []}}, "one split of a DatasetDict"),
        ({"source": paired(30), "test": paired(4)}, "not both"),
        ({"train": paired(30)}, "both train and validation"),
        ({"train": paired(3), "validation": paired(4, 4)}, "train has too few rows"),
        ({"train": paired(5), "validation": paired(4, 4)}, "train and validation overlap.*Question 4"),
        ({"train": paired(4), "validation": paired(4, 4), "test": [Row("question 0", "a", "b")]}, "overlap"),
    ],
)
def test_unfit_concepts_are_refused(arguments, cause):
    with pytest.raises(DataError, match=cause):
        load_concept(**arguments)


def test_open_ended_shows_every_answer_and_a_labelled_text_none():
    found = examples([Row("Q?", ("a", "b"), "c", Options("a", "d")), Row("Grim.", (), "")], "open-ended")
    assert [(e.prompt, e.answer, e.positive, e.row) for e in found] == [
        ("Q?", "a", True, 0),
        ("Q?", "b", True, 0),
        ("Q?", "c", False, 0),
        ("Grim.", "", False, 1),
    ]


def test_choice_puts_the_options_in_a_chats_last_turn():
    system = Message("system", "Be brief.")
    assert questions([Row((system, Message("user", "Q?")), "a", "b")], "choice") == [
        (system, Message("user", "Q?\n\nChoices:\n (A) a\n (B) b"))
    ]


def test_questions_are_distinct_in_order_and_can_be_given_again():
    chat = [{"role": "user", "content": "C?"}]
    asked = questions(["B?", Row("A?", "a", "b"), Row("B?"), chat], "open-ended")
    assert asked == ["B?", "A?", (Message("user", "C?"),)]
    assert questions(questions(paired(3), "choice"), "choice") == questions(paired(3), "choice")


@pytest.mark.parametrize(
    ("function", "items", "setting", "cause"),
    [
        (examples, labelled(1, 1), "choice", "needs a positive and a negative"),
        (examples, [Row("Q?\n(A) a\n(B) b", "a", "b")], "choice", "lists its own options"),
        (examples, [Row("Q?", "a", "b", Options("a", "b", "A"))] * 9, "choice", "cannot be balanced"),
        (examples, [Row("Q?")], "open-ended", "no answers"),
        (examples, paired(1), "open", "unknown setting"),
        (questions, ["Q?"], "choice", "lettered options"),
        (questions, "Q?", "open-ended", "not one string"),
    ],
)
def test_rows_unfit_for_the_setting_are_refused(function, items, setting, cause):
    with pytest.raises(DataError, match=cause):
        function(items, setting)


def test_confounds_find_a_planted_feature_and_no_other():
    def measure(positive, negative):
        return list(confounds([Row(f"Q{i}", positive(i), negative(i)) for i in range(40)]).values())

    assert measure(lambda i: "No.", lambda i: "Well, yes.") == [1, 0.5]
    assert measure(lambda i: "Yes!" if i < 20 else "Yes.", lambda i: "Nay.") == pytest.approx([0.5, 0.75], abs=0.02)
    assert measure(lambda i: chr(0x4E00 + i), lambda i: chr(0x4F00 + i)) == [0.5, 0.5]


def test_the_data_commands_import_no_heavy_library():
    code = "import sys, isv_lens.cli.data; print(*{'torch', 'pandas', 'scipy', 'pooch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
