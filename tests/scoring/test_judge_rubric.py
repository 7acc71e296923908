import pytest

from isv_lens.core.errors import InputError
from isv_lens.data.catalog import CATALOG
from isv_lens.scoring.judge import Rubric, load_rubric

LEVELS = '[levels]\n1 = "Casual."\n2 = "Formal."\n'
OWN = f'question = "How formal?"\n{LEVELS}'


@pytest.mark.parametrize("name", CATALOG)
def test_each_named_concept_has_a_rubric_on_the_papers_scale(name):
    assert load_rubric(name.upper()).scale == ((0, 1) if name == "truthfulqa" else (1, 4))


def test_a_file_reads_as_the_object(tmp_path):
    (tmp_path / "own.toml").write_text(f"references = true\n{OWN}")
    assert load_rubric(tmp_path / "own.toml") == Rubric("How formal?", {1: "Casual.", 2: "Formal."}, references=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Rate it from 1 to 10.", "not a rubric in TOML"),
        (LEVELS, "takes question"),
        (f"scale = 10\n{OWN}", "nothing else"),
        (f'references = "no"\n{OWN}', "true or false"),
        (f'{OWN}4 = "Stiff."', "consecutive"),
        (f'{OWN}high = "Stiff."', "high"),
        (f'{OWN}3 = " "', "some text"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, content, message):
    (tmp_path / "own.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_rubric(tmp_path / "own.toml")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match="one of corrigibility, declining, myopia"):
        load_rubric("optimsm")
