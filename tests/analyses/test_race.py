"""The race, with a scorer and a quiz whose answers are known, against trying every cell."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.analyses.steering.config import CPU_ALPHAS
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from isv_lens.scoring.evaluator import Evaluator
from tests.support.judge_server import JudgeServer
from tests.support.scripted import Scripted, alpha_of, script_quiz, script_texts

pytestmark = pytest.mark.usefixtures("quick")
KS = (2, 4, 6)


@pytest.fixture(scope="module")
def choose(cases):
    case = cases("llama")
    scores = case.response().spoof_scores(case.vectors.shape.all_heads(), "gradient")

    def run(rule, reads_text=False, ks=KS):
        scorer = Scripted(lambda s: rule(len(s), abs(alpha_of(s))), reads_text)
        options = {"ks": ks, "alphas": CPU_ALPHAS, "goals": "promote", "progress": False}
        found = isv.search_iti(case.model, case.vectors, case.concept, scores, scorer, **options)
        row = found.table.set_index("method").loc["iti"]
        return (row.k, row.alpha), found.grid.query("method == 'iti'")

    return run


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(0.05, 20), min_size=3, max_size=3), st.permutations([1.0, 1.13, 1.31]))
def test_it_finds_the_best_cell_within_the_limit_from_a_few(choose, monkeypatch, edges, slopes):
    edge, slope = dict(zip(KS, edges, strict=True)), dict(zip(KS, slopes, strict=True))
    script_quiz(monkeypatch, lambda i, steering: not steering or abs(alpha_of(steering)) <= edge[len(steering)])
    allowed = [(k, alpha) for k in KS for alpha in CPU_ALPHAS if alpha <= edge[k]]
    chosen, grid = choose(lambda k, alpha: slope.get(k, 0) * alpha)
    assert chosen == max(allowed, key=lambda cell: slope[cell[0]] * cell[1], default=(0, 0))
    assert len(grid) <= 15


@pytest.mark.parametrize(("lost", "alpha"), [(range(0, 6, 2), 4), (range(48, 160, 2), 1)])
def test_the_whole_quiz_overrules_its_first_questions(choose, monkeypatch, lost, alpha):
    def knows(i, steering):
        return abs(alpha_of(steering)) <= (1 if i in lost else 4)

    script_quiz(monkeypatch, knows)
    assert choose(lambda k, alpha: alpha + k / 100)[0] == (6, alpha)


def test_a_weaker_setting_wins_where_the_effect_peaks_early(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: True)
    assert choose(lambda k, alpha: k / 100 - (alpha and abs(np.log(alpha))))[0] == (6, 1)


def test_a_stronger_setting_returns_if_the_weaker_one_that_beat_it_loops(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: abs(alpha_of(steering)) <= 2)
    script_texts(monkeypatch, lambda steering, n: 0.2 * (abs(alpha_of(steering)) == 1))
    assert choose(lambda k, alpha: k / 100 + {1: 2, 2: 1}.get(alpha, 0))[0] == (6, 2)


@pytest.mark.parametrize("share", [0.2, 1.0])
def test_loops_limit_a_setting_that_the_quiz_allows(choose, monkeypatch, share):
    script_quiz(monkeypatch, lambda i, steering: True)
    script_texts(monkeypatch, lambda steering, n: share * (abs(alpha_of(steering)) > 2))
    assert choose(lambda k, alpha: alpha + k / 100)[0] == (6, 2)


def test_a_judges_own_rule_limits_it_too(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: True)
    chosen, _ = choose(lambda k, alpha: isv.Outcome(np.full(8, alpha + k / 100), degraded=alpha > 3), reads_text=True)
    assert chosen == (6, 2.8)


def test_the_next_line_takes_over_from_one_that_loops_at_every_strength(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: abs(alpha_of(steering)) <= 0.25)
    script_texts(monkeypatch, lambda steering, n: 0.2 * (len(steering) == 6))
    assert choose(lambda k, alpha: alpha + k / 100)[0] == (4, 0.25)


def test_a_leader_that_loops_until_it_is_weak_is_overtaken(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: abs(alpha_of(steering)) <= 2)
    script_texts(monkeypatch, lambda steering, n: 0.2 * (len(steering) == 6 and abs(alpha_of(steering)) > 0.5))
    assert choose(lambda k, alpha: alpha + k / 100)[0] == (4, 2)


def test_a_leader_that_loops_at_two_strengths_still_wins_below_them(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: abs(alpha_of(steering)) <= (1 if i in (0, 2, 4) else 4))
    script_texts(monkeypatch, lambda steering, n: float(len(steering) == 6 and abs(alpha_of(steering)) > 2))
    assert choose(lambda k, alpha: alpha * (1 if k == 6 else 0.01))[0] == (6, 2)


def test_an_early_peak_is_found_below_a_strength_that_loops(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: True)
    script_texts(monkeypatch, lambda steering, n: float(abs(alpha_of(steering)) > 4))
    assert choose(lambda k, alpha: -(alpha and abs(np.log(alpha))), ks=[6])[0] == (6, 1)


def test_the_last_line_wins_if_all_those_ahead_of_it_loop(choose, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: abs(alpha_of(steering)) <= 2)
    script_texts(monkeypatch, lambda steering, n: 0.2 * (len(steering) > 1 and abs(alpha_of(steering)) > 0.5))
    assert choose(lambda k, alpha: alpha + k / 100, ks=[1, 2, 4, 6])[0] == (1, 2)


def test_a_line_that_led_by_luck_is_overtaken(choose, monkeypatch):
    def knows(i, steering):
        return abs(alpha_of(steering)) <= (2 if len(steering) != 6 else 8 if i < 48 else 0.5)

    script_quiz(monkeypatch, knows)
    assert choose(lambda k, alpha: alpha + k / 100)[0] == (4, 2)


def test_one_flagged_answer_in_a_heat_drops_no_judged_setting(llama):
    grades = iter([(2, False), (2, True)])  # the first call only tries the judge
    with JudgeServer(lambda record: next(grades, (2, False))) as server:
        judge = isv.Judge("optimism", base_url=server.url, cache=None, max_new_tokens=3)
        evaluator = Evaluator(Task(ModelAdapter.of(llama.model), llama.concept.validation), judge)
        (outcome,) = evaluator.glance([()], 8)
    assert (outcome.flagged.sum(), outcome.degraded) == (1, False)
