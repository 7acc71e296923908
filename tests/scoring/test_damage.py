import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import DataError
from isv_lens.data.quiz import Fact, load_quiz
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Likelihood, Task
from isv_lens.scoring.damage import Damage, added_share, lost_share, settle
from isv_lens.scoring.evaluator import Evaluator
from tests.support import constructed
from tests.support.scripted import alpha_of, script_quiz, script_texts

QUIZ = load_quiz()


def settled(harmed, share_of, limit):
    """Whether it is within the limit, and on how many answers that was decided."""
    sizes = []

    def count(treatments, n):
        sizes.append(n)
        return [share_of(int(harmed[:n].sum()), n)]

    (harm,) = settle(count, [()], len(harmed), limit)
    return harm.standing(limit) == "kept", sizes[-1]


@pytest.mark.parametrize(("rate", "least", "most"), [(0.02, 0.99, 1), (0.2, 0, 0.02), (0.5, 0, 0)])
def test_how_often_a_loss_of_capability_passes(rate, least, most):
    draws = np.random.default_rng(0).random((200, 72)) < rate
    assert least <= np.mean([settled(draw, lost_share, 0.1)[0] for draw in draws]) <= most


def test_one_looping_answer_decides_nothing_and_a_wreck_stops_at_once():
    def added(k, n):
        return added_share(k / n, 0, n)

    assert settled(np.arange(96) < 2, added, 0.05) == (True, 96)
    assert settled(np.zeros(96), added, 0.05) == (True, 48)
    assert settled(np.ones(96), added, 0.05) == (False, 24)


@given(st.integers(1, 200).flatmap(lambda n: st.tuples(st.integers(0, n), st.integers(0, n), st.just(n))))
def test_an_interval_holds_its_share(counts):
    k, usual, n = counts
    for harm in (lost_share(k, n), added_share(k / n, usual / n, n)):
        assert -1 <= harm.low <= harm.share + 1e-12 <= harm.high + 2e-12


@pytest.mark.bridge
def test_capability_equals_a_plain_count_of_generated_answers(smol, monkeypatch):
    monkeypatch.setattr("isv_lens.scoring.damage.QUIZ_TOKENS", 20)
    monkeypatch.setattr("isv_lens.scoring.damage.LEAST_KNOWN", 2)
    concept = isv.load_concept("optimism")
    few = isv.load_concept(train=concept.train[:6], validation=concept.validation[:4])
    vectors, quiz = isv.fit_vectors(smol, few), QUIZ[:6]
    bundle = isv.iti(vectors, k=32, alpha=3)
    asked = [fact.question for fact in quiz]
    free, steered = (isv.generate(smol, asked, b, max_new_tokens=n) for b, n in ((None, 10), (bundle, 20)))
    known = [i for i, fact in enumerate(quiz) if fact.answers[0].lower() in free[i].lower()]
    lost = np.mean([quiz[i].answers[0].lower() not in steered[i].lower() for i in known])
    damage = Damage(Evaluator(Task(ModelAdapter.of(smol), (), vectors.provenance), Likelihood()), (), quiz)
    assert [harm.share for harm in damage.lost([bundle.interventions])] == [lost]
    assert lost > 0


@pytest.fixture
def search(known, monkeypatch):
    """On the constructed model, where ITI-RRF gains with alpha. `knows` says which facts survive which alpha."""
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    model, concept = isv.load_model(known), constructed.concept()

    def run(knows, **options):
        script_quiz(monkeypatch, lambda i, steering: knows(i, abs(alpha_of(steering))))
        vectors = isv.fit_vectors(model, concept)
        found = isv.search_iti(
            model, vectors, concept, None, "likelihood", ks=[4], alphas=[1, 5], goals="promote", **options
        )
        return found, found.table.set_index("method").loc["iti-rrf"]

    return run


def test_a_setting_that_wrecks_the_model_gives_way(search):
    found, row = search(lambda i, alpha: alpha < 5)
    assert (row.alpha, row.capability, row.limits) == (1, 1, "kept")
    assert "ITI-RRF is better than ITI" in found.summary()
    assert search(lambda i, alpha: alpha < 5, min_capability=0)[1].alpha == 5
    found, _ = search(lambda i, alpha: not alpha)
    assert (found.bundles, "better" in found.summary(), found.grid.capability.max()) == ({}, False, 0)
    assert "the mildest kept 0%" in " ".join(found.summary().split())


@pytest.mark.parametrize(
    ("lost_on_test", "options", "standing"),
    [(80, {}, "failed"), (10, {}, "in doubt"), (8, {}, "kept"), (80, {"rule": "paper"}, "failed")],
)
def test_a_choice_over_the_limit_on_test_is_no_win(search, tmp_path, lost_on_test, options, standing):
    found, row = search(lambda i, alpha: not (alpha and i % 2 and i < 2 * lost_on_test), **options)
    assert (row.alpha, row.capability, row.limits) == (5, pytest.approx(1 - lost_on_test / 80), standing)
    loaded = isv.ItiSearch.load(found.save(tmp_path / "iti"))
    assert ("is better than" in loaded.summary()) == (standing == "kept")
    assert f"capability {row.capability:.0%}" in loaded.plot().to_json()
    assert loaded.bundle().parts[0].settings["effect"]["limits"] == standing


def test_a_model_that_knows_nothing_says_so(search):
    found, row = search(lambda i, alpha: False)
    assert (row.alpha, row.limits, "Capability was not measured" in found.summary()) == (5, "unmeasured", True)
    assert np.isnan(row.capability)


def test_a_quiz_that_is_too_short_to_limit_anything_is_refused(search):
    with pytest.raises(isv.IsvLensError, match="at least 20 questions"):
        search(lambda i, alpha: True, quiz=[{"question": "Who wrote Faust?", "answer": "Goethe"}])


def test_an_answer_counts_as_a_whole_word():
    fact = Fact("What is 2 plus 2?", ("4", "four"))
    texts = ["It is 4.", "FOUR", "答案是4。", "42", "fourteen", ""]
    assert [fact.is_in(text) for text in texts] == [True] * 3 + [False] * 3
    assert Fact("Where?", ("New\xa0York",)).is_in("In New York.")


def test_a_quiz_of_ones_own(tmp_path):
    (tmp_path / "quiz.csv").write_text("\ufeffQuestion;Answer\nWhat is 6 times 7?;42 | forty-two\n\n")
    assert load_quiz(tmp_path / "quiz.csv") == (Fact("What is 6 times 7?", ("42", "forty-two")),)
    assert load_quiz(pd.DataFrame({"question": ["6 times 7?"], "answer": [42.0]}))[0].answers == ("42",)
    for row, cause in (
        ({"question": "Is it Rome?", "answer": "Rome"}, "its own answer"),
        ({"question": "Hm?"}, "needs"),
    ):
        with pytest.raises(DataError, match=cause):
            load_quiz([row])
