import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import isv_lens as isv
from isv_lens.analyses.mining.config import JUDGE_ALPHAS, PAPER_ALPHAS
from isv_lens.analyses.mining.curve import Curve
from isv_lens.core.errors import DataError, InputError
from tests.support import constructed, tiny
from tests.support.case import MIN_AUC
from tests.support.scripted import Scripted, alpha_of, script_texts

ALPHAS = [-8, -4, -2, -1, 1, 2, 4, 8]
HEAD = (1, 2)


@pytest.fixture(autouse=True)
def sound_text(monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)


def mine(case, scorer="likelihood", heads=HEAD, concept=None, **options):
    options = {"alphas": ALPHAS, "min_auc": 0, "downstream_auc": MIN_AUC, "extremes": 0} | options
    return isv.mine(case.model, case.vectors, concept or case.concept, heads, scorer, **options)


def curve(scores, degraded=()):
    alphas = np.arange(len(scores)) - len(scores) // 2.0
    return Curve(alphas, np.array(scores, dtype=float)[:, None], np.isin(alphas, degraded))


def test_the_papers_alphas():
    assert (len(PAPER_ALPHAS), PAPER_ALPHAS[-3:], PAPER_ALPHAS[21]) == (42, (100, 150, 200), 1)


def test_the_constructed_models_inverted_head_is_mined_as_an_isv(known, monkeypatch):
    monkeypatch.undo()
    model, concept = isv.load_model(known), constructed.concept()
    found = isv.mine(
        model, isv.fit_vectors(model, concept), concept, alphas=[-0.2, -0.1, 0.1, 0.2], min_effect=0, n_selected=1
    )
    kinds = found.heads.set_index(["split", "layer", "head"]).kind
    assert kinds["validation"].tolist() == ["rsv", "isv", "neither", "neither"]
    assert set(found.samples["head"]) == {0, 1}


def test_scores_statistics_and_spoof_equal_plain_hugging_face(case):
    found = mine(case, min_effect=0, min_mono=0.01)
    alphas = np.array(sorted([0, *ALPHAS]))
    for split in ("validation", "test"):
        rows, row = case.concept.splits[split], found.heads.set_index("split").loc[split]
        values = np.array([[case.plain.likelihood(r, case.offsets([HEAD], a)) for r in rows] for a in alphas])
        means = values.mean(1)
        np.testing.assert_allclose(found.curves.query("split == @split and direction == 'mu'").score, means, rtol=1e-4)
        assert row.s_mono == pytest.approx(np.corrcoef(np.arange(9), means.argsort().argsort())[0, 1])
        assert row.s_isv == pytest.approx(means[:5].max() - means[4:].min(), abs=1e-5)
        assert row.s_rsv == pytest.approx(means[4:].max() - means[:5].min(), abs=1e-5)
        assert row.share_up == np.mean(np.polyfit(alphas, values, 1)[0] > 0) == 1 - row.share_down
        downstream = case.vectors.downstream_of(HEAD, MIN_AUC)
        assert row.spoof == pytest.approx(
            case.plain.spoof(case.vectors.mu, [r.prompt for r in rows], HEAD, downstream, alphas), rel=1e-3
        )


@given(st.lists(st.floats(0, 1), min_size=7, max_size=7))
def test_mirroring_a_curve_swaps_isv_and_rsv(scores):
    one, mirrored = curve(scores), curve(scores[::-1])
    assert mirrored.kind(0.5, 0.1) == {"isv": "rsv", "rsv": "isv", "neither": "neither"}[one.kind(0.5, 0.1)]
    assert mirrored.statistics["s_isv"] == pytest.approx(one.statistics["s_rsv"], nan_ok=True)


@pytest.mark.parametrize(
    "bad", [curve([0.5] * 7), curve(range(7), degraded=[-3, -2, 3]), curve(range(11), degraded=range(1, 6))]
)
def test_a_flat_short_or_one_sided_curve_is_neither_and_has_no_numbers(bad):
    assert bad.kind(0.5, 0) == "neither"
    assert all(map(math.isnan, bad.statistics.values()))


def test_degraded_alphas_are_pruned_one_by_one_or_stop_their_side(case):
    def rule(steering):
        alpha = alpha_of(steering)
        return isv.Outcome(np.full(8, 99.0 if alpha == 4 else -alpha), degraded=alpha == 4)

    pruned, stopped = (
        mine(case, Scripted(rule), stop_at_first=stop, min_effect=1).heads.iloc[0] for stop in (False, True)
    )
    assert (pruned.alpha_max, pruned.n_alphas, pruned.s_isv, pruned.kind) == (8, 8, 16, "isv")
    assert (stopped.alpha_max, stopped.n_alphas, stopped.s_isv) == (2, 7, 10)
    expected = case.response(alphas=[-8, -4, -2, -1, 0, 1, 2]).measure(HEAD).spoof
    assert stopped.spoof == pytest.approx(expected, rel=1e-4)


def test_degraded_answers_are_left_out_and_not_adjusted(case):
    def rule(steering):
        flagged = np.arange(8) < abs(alpha_of(steering)) / 2
        return isv.Outcome(np.where(flagged, 4.0, 2.0), flagged=flagged)

    found = mine(case, Scripted(rule), min_effect=0)
    assert (set(found.curves.score), found.heads.kind.tolist()) == ({2}, ["neither"])


def test_the_threshold_comes_from_random_directions_of_the_same_norm(case):
    heads = [(0, 0), (0, 1), (1, 0), (2, 3)]

    def rule(steering):
        own = bool(steering) and torch.equal(steering[0].tensor, case.vectors.mu[steering[0].site])
        if steering:
            assert steering[0].tensor.norm() == pytest.approx(float(case.vectors.mu[steering[0].site].norm()))
        return alpha_of(steering) * ((0.5 if steering[0].site == (0, 0) else -2) if own else 1)

    found = mine(case, Scripted(rule), heads)
    validation = found.heads.query("split == 'validation'")
    assert (found.min_effect, set(validation.control)) == (16, {16})
    assert validation.kind.tolist() == ["neither", "isv", "isv", "isv"]


def test_without_extras_the_choices_are_the_same_and_no_control_is_measured(case):
    heads, scorer = case.vectors.top(3), Scripted(alpha_of)
    full, bare = (
        mine(case, Scripted(alpha_of), heads, min_effect=0),
        mine(case, scorer, heads, min_effect=0, extras=False),
    )
    pd.testing.assert_frame_equal(bare.retested, full.retested)
    assert all(torch.equal(s[0].tensor, case.vectors.mu[s[0].site]) for _, s in scorer.seen if s)
    assert bare.validation.spoof.isna().all()
    assert mine(case, Scripted(alpha_of), heads, extras=False).min_effect == 16  # a threshold still needs them


def test_a_selected_head_whose_text_breaks_is_cut_back_and_gives_way(case, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: float(steering[0].site == (0, 0) and abs(alpha_of(steering)) >= 4))
    scorer = Scripted(
        lambda steering: (steering and alpha_of(steering) * (3 - steering[0].site.layer)) or 0, reads_text=False
    )
    found = mine(case, scorer, [(0, 0), (1, 0), (2, 0)], min_effect=1, n_selected=1).heads
    assert found.query("split == 'validation'").alpha_max.tolist() == [2, 8, 8]
    assert found.query("selected").layer.tolist() == [1, 1]


def test_test_rows_change_nothing_that_is_chosen(case):
    other = replace(case.concept, test=isv.load_rows(tiny.rows()[50:58]).rows)
    heads = case.vectors.top(6)
    one, two = (mine(case, heads=heads, concept=c, min_effect=0).heads for c in (case.concept, other))
    pd.testing.assert_frame_equal(one.query("split == 'validation'"), two.query("split == 'validation'"))
    assert one.query("split == 'test'").s_isv.tolist() != two.query("split == 'test'").s_isv.tolist()


def test_a_judge_sweeps_the_extremes_coarsely_and_tests_finely(case):
    heads = case.vectors.shape.all_heads()[:12]
    scorer = Scripted(
        lambda steering: isv.Outcome(np.full(8, alpha_of(steering)), degraded=abs(alpha_of(steering)) > 35)
    )
    found = mine(case, scorer, heads, alphas=None, extremes=2, min_effect=1)
    ranked = case.response().spoof_scores(heads).to_frame()
    swept = found.curves.query("split == 'validation'")
    assert set(zip(swept.layer, swept["head"], strict=True)) == {
        (r.layer, r.head) for r in ranked.iloc[[0, 1, -2, -1]].itertuples()
    }
    assert set(swept.alpha) == {0, *JUDGE_ALPHAS}
    assert set(found.curves.query("split == 'test'").alpha.abs()) == {0, 2.5, 5, 10, 20, 30, 40}


def test_the_papers_check_and_saving(case, tmp_path):
    found = mine(case, heads=case.vectors.shape.all_heads(), min_effect=0, n_selected=2)
    rows = found.heads.query("split == 'validation' and kind != 'neither'").dropna(subset="spoof")
    everything, selected = found.check().itertuples()
    assert everything.auc == pytest.approx(roc_auc_score(rows.kind == "rsv", rows.spoof))
    assert everything.accuracy == np.mean((rows.kind == "rsv") == (rows.spoof >= 0))
    assert everything.accuracy_low < everything.accuracy < everything.accuracy_high
    assert (everything.n_isv + everything.n_rsv, max(selected.n_isv, selected.n_rsv)) == (len(rows), 2)
    thresholds = found.thresholds()
    assert thresholds.auc[0] == everything.auc
    assert thresholds.n_isv.iloc[-1] + thresholds.n_rsv.iloc[-1] < len(rows)

    loaded = isv.Mining.load(found.save(tmp_path / "mine"))
    for name in ("heads", "curves", "samples"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(found, name), check_column_type=False)
    assert (loaded.settings, loaded.min_effect) == (found.settings, found.min_effect)


def test_bad_input_is_named(case):
    for options, cause in (
        ({"alphas": [1, 2, 3, 4]}, "both signs"),
        ({"min_mono": 2}, "min_mono"),
        ({"max_questions": 0}, "at least 1"),
    ):
        with pytest.raises(InputError, match=cause):
            mine(case, **options)
    with pytest.raises(DataError, match="no test rows"):
        mine(case, concept=replace(case.concept, test=()))


def test_a_memo_never_gives_one_functions_scores_for_anothers(case):
    def scorer(sign):
        return lambda model, rows, bundle: [sign * sum(item.coefficient for item in bundle.interventions)] * len(rows)

    memo = {}
    found = [mine(case, heads=[(1, 1)], scorer=scorer(sign), min_effect=0, memo=memo) for sign in (1, -1)]
    assert [one.validation.kind.item() for one in found] == ["rsv", "isv"]


def test_random_directions_are_not_their_own_control(case):
    vectors = isv.fit_vectors(case.model, case.concept, direction="random")
    found = isv.mine(case.model, vectors, case.concept, [(1, 1)], alphas=[-2, -1, 1, 2], downstream_auc=0.4)
    own, control = (
        points.score.tolist() for _, points in found.curves.query("split == 'validation'").groupby("direction")
    )
    assert own != control
