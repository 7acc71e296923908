from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import isv_lens as isv
from isv_lens.core import stats
from isv_lens.core.errors import InputError
from isv_lens.data import examples
from tests.support import constructed, tiny
from tests.support.scripted import Scripted, script_texts


@pytest.fixture(autouse=True)
def sound_text(monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])


def search(case, scorer="likelihood", concept=None, **options):
    scores = case.response().spoof_scores(case.vectors.shape.all_heads(), "gradient")
    options = {"ks": [2, 6], "alphas": [1, 2, 3], "goals": ["promote"], "rule": "paper"} | options
    return isv.search_iti(case.model, case.vectors, concept or case.concept, scores, scorer, **options)


def size(steering):
    return abs(steering[0].coefficient) if steering else 0


def cell(found, method="iti", goal="promote"):
    row = found.table.set_index(["method", "goal"]).loc[method, goal]
    return row.k, row.alpha


def test_rrf_wins_on_the_constructed_model_where_iti_cancels_itself(known):
    model, concept = isv.load_model(known), constructed.concept()
    found = isv.search_iti(model, isv.fit_vectors(model, concept), concept, None, "likelihood", ks=[4], alphas=[1, 5])
    rrf = found.table.query("method == 'iti-rrf'")
    assert (rrf.alpha.tolist(), rrf.flipped.tolist()) == ([5, -5], [1, 1])
    assert (rrf.gain_low > 0).all()
    assert found.table.method.tolist() == ["baseline", "iti", "iti-rrf", "random-flip"] * 2


def test_the_table_equals_plain_hugging_face_with_the_saved_bundles(case, tmp_path):
    found = search(case, goals=["suppress"])
    loaded = isv.ItiSearch.load(found.save(tmp_path / "iti"))
    pd.testing.assert_frame_equal(loaded.table, found.table)

    def plain(method, rows):
        offsets = loaded.bundle(method, "suppress").offsets
        return np.array([case.plain.likelihood(row, {h: offsets[h] for h in case.vectors.top(16)}) for row in rows])

    values = {method: plain(method, case.concept.test) for method in ("iti", "iti-rrf")}
    row = found.table.set_index("method").loc["iti-rrf"]
    assert (row.score, row["std"]) == pytest.approx((values["iti-rrf"].mean(), values["iti-rrf"].std(ddof=1)), rel=1e-4)
    gains = values["iti"] - values["iti-rrf"]
    assert (row.gain, row.gain_low, row.gain_high) == pytest.approx(stats.mean_interval(gains, range(8)), abs=1e-5)
    assert found.grid.query("method == 'iti'").score.min() == pytest.approx(
        plain("iti", case.concept.validation).mean(), rel=1e-4
    )


def test_test_rows_change_no_choice_and_are_scored_only_for_what_was_chosen(case):
    scorer = Scripted(size)
    search(case, scorer)
    assert {size(steering) for rows, steering in scorer.seen if rows == case.concept.test} == {0, 3}
    other = replace(case.concept, test=isv.load_rows(tiny.rows()[50:58]).rows)
    pd.testing.assert_frame_equal(search(case).grid, search(case, concept=other).grid)


def test_each_k_stops_at_its_first_degraded_alpha(case):
    found = search(
        case,
        Scripted(lambda s: isv.Outcome(np.full(8, float(len(s) * size(s))), degraded=len(s) == 6 and size(s) == 2)),
    )
    tried = found.grid.query("method == 'iti'")
    assert list(zip(tried.k, tried.alpha, strict=True)) == [(2, 1), (6, 1), (2, 2), (6, 2), (2, 3)]
    assert cell(found) == (2, 3)  # it ties with (6, 1), and has the lower k


def test_ties_go_to_less_degradation_and_then_the_smaller_alpha(case):
    def rule(steering):
        return isv.Outcome(np.ones(8), flagged=np.arange(8) < (len(steering) == 2))

    assert cell(search(case, Scripted(rule))) == (6, 1)


def test_degraded_answers_never_help(case):
    def rule(steering):
        flagged = np.arange(8) < 4 * (size(steering) == 3)
        return isv.Outcome(
            np.where(flagged, 2.5 + 1.5 * np.sign(steering[0].coefficient if steering else 0), 2.5), flagged=flagged
        )

    found = search(case, Scripted(rule), goals=["promote", "suppress"])
    assert found.grid.query("method == 'iti' and k == 2 and abs(alpha) == 3").score.tolist() == [1.75, 3.25]
    assert (cell(found), cell(found, goal="suppress")) == ((2, 1), (2, -1))


def test_the_best_cell_gives_way_if_its_text_fails(case, monkeypatch):
    script_texts(monkeypatch, lambda s, n: 0.2 * (len(s) == 6 and size(s) >= 2))  # too little for the screen
    found = search(case, Scripted(lambda s: len(s) * size(s) ** 2, reads_text=False))
    assert cell(found) == (2, 3)
    assert found.grid.query("method == 'iti' and degraded").alpha.tolist() == [2, 3]


def test_no_bundle_is_chosen_if_all_text_fails(case, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: float(bool(steering)))
    found = search(case)
    assert (found.bundles, set(found.table.k), found.table.score.nunique()) == ({}, {0}, 1)
    with pytest.raises(InputError, match="too much damage"):
        found.bundle()


def test_the_control_keeps_the_heads_and_the_number_of_flips(case):
    scorer = Scripted(lambda steering: len(steering) * size(steering))
    chosen = search(case, scorer).bundle().interventions
    controls = [steering for _, steering in scorer.seen[-3:]]
    for control in controls:
        assert [item.site for item in control] == [item.site for item in chosen]
        assert sorted(item.coefficient for item in control) == sorted(item.coefficient for item in chosen)
    assert any([i.coefficient for i in control] != [i.coefficient for i in chosen] for control in controls)


def test_failed_grades_are_counted_and_left_out(case):
    found = search(
        case, Scripted(lambda s: isv.Outcome(np.array([np.nan] + [2.0] * 7), details={"failed": int(size(s) == 3)}))
    )
    assert (set(found.table.score), set(found.table.missing)) == ({2}, {1})
    assert found.gaps["failed"] in (3, 4)  # the cells at alpha 3; with no flip, both methods have the same one


def test_a_memo_spares_all_repeated_work(case):
    scorer, memo = Scripted(size), {}
    first = search(case, scorer, memo=memo)
    scorer.seen.clear()
    pd.testing.assert_frame_equal(search(case, scorer, memo=memo).table, first.table)
    assert not scorer.seen


def test_the_original_itis_ranking_and_scaling(case):
    train, validation = (examples(rows, "open-ended") for rows in (case.concept.train, case.concept.validation))
    z, held_out = (case.plain.last([(e.prompt, e.answer) for e in part]) for part in (train, validation))
    accuracy = isv.probe_accuracy(case.model, case.vectors, case.concept)
    for layer, head in case.vectors.shape.all_heads():
        probe = LogisticRegression().fit(z[:, layer, head], [e.positive for e in train])
        assert accuracy[layer, head] == probe.score(held_out[:, layer, head], [e.positive for e in validation])

    bundle = search(case, ranking=accuracy, scaling="sigma", ks=[3], alphas=[2]).bundle("iti")
    heads = [item.site for item in bundle.interventions]
    assert [accuracy[head] for head in heads] == accuracy.flatten().topk(3).values.tolist()
    unit = torch.nn.functional.normalize(case.vectors.mu[heads[0]], dim=0)
    torch.testing.assert_close(
        bundle.offsets[heads[0]], 2 * (held_out[:, *heads[0]].float() @ unit).std() * unit, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    "options", [{"ks": [17]}, {"ks": [1.5]}, {"alphas": [-1, 1]}, {"goals": ["up"]}, {"scaling": "unit"}]
)
def test_bad_input_is_named(case, options):
    with pytest.raises(InputError, match=next(iter(options)).rstrip("s")):
        search(case, **options)
