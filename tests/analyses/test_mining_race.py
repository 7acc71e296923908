"""Racing, beside mining every point."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import isv_lens as isv
from isv_lens.analyses.mining.config import PAPER_ALPHAS, stage_sizes
from isv_lens.analyses.mining.curve import Curve
from isv_lens.analyses.mining.race import Stage
from isv_lens.analyses.mining.sweep import next_probe, spaced
from isv_lens.core.errors import DataError, StorageError
from tests.results.test_format_1 import RUN
from tests.support import constructed
from tests.support.case import MIN_AUC
from tests.support.scripted import alpha_of, script_texts

SIDE = [alpha for alpha in PAPER_ALPHAS if alpha > 0]
N = 128
MEASURED_SPOOF = Stage.spoof


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr(Stage, "spoof", lambda self, alphas_of, method: dict.fromkeys(alphas_of, 0.0))


class Lines:
    """Each question's score is a shape in alpha, plus a slope of its own. `shapes` has one for each head."""

    settings, scale, reads_text = {"name": "lines"}, (0.0, 1.0), False

    def __init__(self, case, shapes, edge_on_few=20, refuses=0):
        self.mu, self.shapes, self.edge, self.refuses, self.cost = case.vectors.mu, shapes, edge_on_few, refuses, 0

    def prepare(self, task):
        if len(task.rows) == self.refuses:
            raise DataError("All one letter.")
        noise = np.random.default_rng(0).normal(0, 0.1, 2 * N)[[int(row.positive[0]) for row in task.rows]]

        def outcome(steering):
            alpha, self.cost = alpha_of(steering), self.cost + len(noise)
            is_mu = steering and torch.equal(steering[0].tensor, self.mu[steering[0].site])
            mean = self.shapes[steering[0].site](alpha) if is_mu else 0.5 * alpha
            return isv.Outcome(mean + noise * alpha, abs(alpha) > (20 if len(noise) == N else self.edge))

        return lambda steerings: list(map(outcome, steerings))


def mine(case, scorer, **options):
    rows = [isv.Row(f"Question {i}?", (str(i),), ("no",)) for i in range(2 * N)]
    concept = replace(case.concept, validation=tuple(rows[:N]), test=tuple(rows[N:]))
    options = {"min_auc": 0, "downstream_auc": MIN_AUC, "n_selected": 1} | options
    return isv.mine(case.model, case.vectors, concept, list(scorer.shapes), scorer, **options)


def straight(*slopes):
    return {divmod(i, 4): lambda alpha, slope=slope: slope * alpha for i, slope in enumerate(slopes)}


@given(st.integers(0, len(SIDE)), st.sampled_from([*SIDE, np.inf]))
def test_the_edge_is_found_from_any_guess_in_few_probes(n_sound, guess):
    failed = {}
    while (alpha := next_probe(SIDE, failed, guess)) is not None:
        failed[alpha] = alpha not in SIDE[:n_sound]
    assert set(SIDE[max(0, n_sound - 1) : n_sound + 1]) <= failed.keys()
    assert len(failed) <= (2 if guess in SIDE[n_sound - 1 : n_sound] else 10)


def test_alphas_are_spaced_by_halves_and_stages_end_on_all_questions():
    assert (spaced(SIDE[:10]), spaced(SIDE[:12]), spaced([1, 10, 100, 1000])) == ([10, 5], [30, 20, 10, 5], [1000, 100])
    assert [stage_sizes(n) for n in (8, 32, 64, 128)] == [[8], [32], [16, 64], [16, 48, 128]]
    assert stage_sizes(128, "choice") == [48, 128]


@given(st.lists(st.integers(0, 9), min_size=5, max_size=5).filter(np.ptp))
def test_spearman_over_skipped_alphas_is_scipys_on_the_interpolated_curve(scores):
    alphas, grid = np.array([-6.0, -2, 0, 4, 5]), np.arange(-6.0, 6)
    curve = Curve(alphas, np.array(scores, float)[:, None], np.zeros(5, bool), (*np.setdiff1d(grid, alphas), 9))
    assert curve.statistics["s_mono"] == pytest.approx(spearmanr(grid, np.interp(grid, alphas, scores)).statistic)


def test_a_race_decides_as_every_point_does_for_a_fifth_of_the_work_and_resumes(case):
    shapes, memo = straight(3, 1, -2, -1, 0.1, 0.2, -0.2, 0), {}
    every, raced, again = (Lines(case, shapes) for _ in range(3))
    expected, found = mine(case, every, race=False), mine(case, raced, memo=memo)
    same = ["layer", "head", "split", "kind", "selected", "alpha_min", "alpha_max"]
    pd.testing.assert_frame_equal(found.heads[same], expected.heads[same])
    numbers = ["s_mono", "s_isv", "s_rsv", "n_questions"]
    pd.testing.assert_frame_equal(found.heads.query("selected")[numbers], expected.heads.query("selected")[numbers])
    assert 5 * raced.cost < every.cost

    assert found.validation.n_questions.tolist() == [N, 16, N, 16, 16, 16, 16, 16]
    assert (found.heads.n_alphas + found.heads.n_skipped).tolist() == expected.heads.n_alphas.tolist()
    drawn = found.curves.query("direction == 'mu' and not degraded and split == 'validation'")
    assert drawn.groupby(["layer", "head"]).size().tolist() == found.validation.n_alphas.tolist()
    assert "7 x 16" in found.summary()
    assert found.plot((0, 1)).layout.shapes
    pd.testing.assert_frame_equal(mine(case, again, memo=memo).heads, found.heads)
    assert again.cost == 0


def test_a_raced_heads_spoof_score_is_the_slope_over_its_whole_range(case, monkeypatch):
    monkeypatch.setattr(Stage, "spoof", MEASURED_SPOOF)
    scorer, options = Lines(case, straight(3)), {"max_questions": 8, "min_effect": 1}
    raced, every = (mine(case, scorer, race=race, **options).heads for race in (True, False))
    assert (raced.n_skipped > 0).all()
    assert raced.spoof.tolist() == pytest.approx(every.spoof.tolist(), rel=1e-4)


def test_a_questions_slope_counts_the_skipped_alphas():
    alphas, scores = np.array([-10.0, -5, 0, 5, 10]), np.array([3.0, -5, 0, 5, -3])
    curve = Curve(alphas, scores[:, None], np.zeros(5, bool), (*np.setdiff1d(range(-10, 11), alphas),))
    assert np.polyfit(alphas, scores, 1)[0] < 0 < np.polyfit(curve.grid, np.interp(curve.grid, alphas, scores), 1)[0]
    assert (curve.statistics["share_up"], curve.statistics["share_down"]) == (1, 0)


def test_a_head_near_the_threshold_gets_more_questions(case):
    far = mine(case, Lines(case, straight(3, 1, 0.3)), min_effect=80).validation
    near = mine(case, Lines(case, straight(3, 1, 0.3)), min_effect=far.s_rsv[1]).validation
    assert far.n_questions.tolist() == [N, 16, 16]
    assert (near.n_questions > 16).tolist() == [True, True, False]


def test_a_head_whose_monotonicity_is_in_doubt_gets_its_whole_curve(case):
    shapes = straight(3) | {(0, 1): lambda alpha: 10 * abs(alpha + 3)}
    raced, every = (mine(case, Lines(case, shapes), min_effect=1, race=race).validation for race in (True, False))
    assert (raced.n_skipped > 0).tolist() == [True, False]
    assert raced.s_mono.tolist() == every.s_mono.tolist()


@pytest.mark.parametrize("on_few", [0, 5, 60])
def test_a_selected_heads_edge_is_that_of_all_the_questions(case, on_few):
    scorer = Lines(case, straight(3), on_few)
    assert mine(case, scorer).heads.alpha_max.tolist() == [20, 20]


def test_a_stage_that_the_scorer_refuses_is_passed_over(case):
    assert mine(case, Lines(case, straight(3, 0), refuses=16)).validation.n_questions.tolist() == [N, 48]


def test_a_cut_moves_the_end_of_the_curve_its_control_and_its_test(case, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: float(alpha_of(steering) > 7))
    found = mine(case, Lines(case, straight(3)))
    sound = found.curves.query("not degraded").groupby(["split", "direction"]).alpha
    assert (sound.min().tolist(), sound.max().tolist()) == ([-20] * 3, [7] * 3)


def test_a_folder_that_began_with_every_point_carries_on_so(known, tmp_path):
    isv.save_rows(isv.load_rows(constructed.rows()), tmp_path / "signs.jsonl")
    run = isv.Run(known, tmp_path / "signs.jsonl", shutil.copytree(RUN, tmp_path / "run"))
    options = {"max_questions": 8, "heads": "0.0,0.1", "alphas": "-0.2,-0.1,0.1,0.2", "min_effect": 0}
    assert not run.results["mine"].settings.race
    with pytest.raises(StorageError, match="it mined every point"):
        run.mine(race=True, **options)
    assert [run.mine(**options).settings.race for _ in range(2)] == [False, False]
    assert run.mine(race=True, replace=True, **options).settings.race
    assert run.mine(**options).settings.race
