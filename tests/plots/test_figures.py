from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.mining.curve import Curve
from isv_lens.core.errors import InputError
from isv_lens.core.histograms import bars
from isv_lens.core.theme import INVERTED, REGULAR
from tests.plots.synthetic import ALPHAS, MARKUP, SOUND, Synthetic

made = Synthetic()
HEAD = made.scores.heads[1]


def traces(figure, **wanted):
    return list(figure.select_traces(wanted))


def bands(figure, xref="x"):
    return [(shape.x0, shape.x1) for shape in figure.layout.shapes if (shape.type, shape.xref) == ("rect", xref)]


def test_the_spoof_map_tells_unscored_undefined_and_uncertain_from_zero():
    cells, crosses = made.scores.plot().data
    verdicts = set()
    for one in made.scores:
        layer, head = one.head
        np.testing.assert_equal(cells.z[head, layer], one.spoof)
        assert (cells.text[head, layer] == "?") == (one.verdict == "uncertain")
        assert (one.head in zip(crosses.x, crosses.y, strict=True)) == (one.verdict == "undefined")
        assert cells.hovertext[head, layer].startswith(f"Head {one.head}: {one.verdict}")
        verdicts.add(one.verdict)
    assert len(verdicts) == 4
    assert np.isfinite(cells.z).sum() == len(made.scores) - len(crosses.x)
    assert (cells.zmid, dict(cells.colorscale)[0.25], dict(cells.colorscale)[0.75]) == (0, INVERTED, REGULAR)


def test_projections_count_every_example_in_its_own_bin():
    for bar, side in zip(made.vectors.plot(HEAD).data, (True, False), strict=True):
        values = made.vectors.projections[made.vectors.positive == side, HEAD.layer, HEAD.head].numpy()
        assert bar.name == ("positive" if side else "negative")
        assert [(abs(values - x) < bar.width / 2).sum() for x in bar.x] == list(bar.y)
        assert sum(bar.y) == 60


@pytest.mark.parametrize("values", [[-1e-3, 1e-3, 5.0], [0.0, 0.0], [-2.0]])
def test_no_bin_mixes_signs(values):
    (bar,) = bars({("all", "black"): np.array(values)})
    assert (bar["y"][bar["x"] < 0].sum(), bar["y"].sum()) == (sum(value < 0 for value in values), len(values))


def test_each_response_curve_belongs_to_the_head_it_names():
    one, seen = made.scores[HEAD], set()
    figure = made.scores.plot(str(HEAD))
    for lines in traces(figure, mode="lines"):
        for name, alpha, kappa in zip(lines.text, lines.x, lines.y, strict=True):
            assert np.isnan(alpha) or kappa == pytest.approx(one.kappa(name, alpha))
    for points in traces(figure, mode="markers"):
        for name, gamma in zip(points.text, points.y, strict=True):
            assert (gamma, points.marker.color) == (one.gamma(name), INVERTED if gamma < 0 else REGULAR)
            seen.add(name)
    assert seen == set(map(str, one.downstream))


def test_the_overview_shows_each_kind_with_its_own_effect_and_colour():
    figure, heads = made.mining.plot(), made.mining.validation
    for kind, colour in (("isv", INVERTED), ("rsv", REGULAR)):
        effect, auc, histogram = traces(figure, legendgroup=kind.upper())
        rows = heads[heads.kind == kind]
        assert len(rows) > 1
        np.testing.assert_array_equal([effect.x, effect.y, auc.y], [rows.s_mono, rows[f"s_{kind}"], rows.auc])
        assert sum(histogram.y) == rows.spoof.count()
        assert effect.marker.color == histogram.marker.color == colour


def test_a_sweep_joins_only_sound_points_and_shades_the_rest():
    figure = made.mining.plot(HEAD)
    own = made.mining.curves.merge(pd.DataFrame([HEAD])).query("split == 'validation' and direction == 'mu'")
    line, crosses = traces(figure, name="validation", xaxis="x2")
    np.testing.assert_array_equal([line.x, line.y], [ALPHAS[SOUND], own.score[SOUND]])
    assert (list(crosses.x), crosses.mode, line.line.color) == (list(ALPHAS[~SOUND]), "markers", INVERTED)
    assert bands(figure, "x2") == [(-50, -6), (14, 50)]
    assert list(traces(figure, name="validation", xaxis="x")[1].x) == [-8, 20]


def test_a_sweep_has_a_band_over_its_sound_range_unless_it_was_stored_without():
    own = made.mining.curves.merge(pd.DataFrame([HEAD])).query("split == 'validation' and direction == 'mu'")[SOUND]
    (band,) = traces(made.mining.plot(HEAD), fill="toself", xaxis="x")
    assert set(zip(band.x, band.y, strict=True)) == {
        (r.alpha, y) for r in own.itertuples() for y in (r.band_low, r.band_high)
    }
    older = replace(made.mining, curves=made.mining.curves.drop(columns=["band_low", "band_high"])).plot(HEAD)
    assert (traces(older, fill="toself"), "Band" in older.layout.title.subtitle.text) == ([], False)


def test_the_band_is_the_interval_of_the_change_and_ignores_how_questions_differ():
    rng, alphas = np.random.default_rng(0), np.array([-1.0, 0, 1])
    slopes = rng.normal(0.1, 0.02, 400)
    curve = Curve(alphas, rng.normal(0, 5, 400) + np.outer(alphas, slopes), np.zeros(3, bool))
    low, high = curve.band(list(map(str, range(400))))
    half = 1.966 * slopes.std(ddof=1) / 20 * abs(alphas)
    np.testing.assert_allclose([curve.scores - low, high - curve.scores], [half, half], rtol=0.05, atol=1e-12)


def test_a_degraded_alpha_inside_the_range_is_shaded_alone():
    figure = replace(made.mining, curves=made.mining.curves.eval("degraded = alpha == 2")).plot(HEAD)
    assert (bands(figure), bands(figure, "x2")) == ([(1, 3)], [])


def test_the_selected_heads_panels_hold_the_curves_that_their_titles_name():
    figure = made.mining.plot("curves")
    selected = made.mining.validation.query("selected")
    assert len(figure.layout.annotations) == len(selected)
    for row in selected.itertuples():
        (title,) = (note for note in figure.layout.annotations if f"Head {row.layer}.{row.head}:" in note.text)
        own = made.mining.curves.query("layer == @row.layer and head == @row.head and split == 'test' and not degraded")
        assert list(traces(figure, name="test", xaxis=title.xref.split()[0])[0].y) == own.score.tolist()


def test_the_threshold_map_puts_each_auc_at_its_thresholds():
    figure, frame = made.mining.plot("thresholds"), made.mining.thresholds()
    cells, labels = figure.data
    for axis, places, column in (("xaxis", cells.x, "min_mono"), ("yaxis", cells.y, "min_effect")):
        np.testing.assert_allclose(np.array(figure.layout[axis].ticktext, float)[places], frame[column], rtol=5e-3)
    np.testing.assert_array_equal(cells.z, frame.auc)
    assert ["none" in text for text in labels.text] == frame.auc.isna().tolist()


@pytest.mark.parametrize("which", ["overview", "curves", "thresholds"])
def test_mining_that_found_nothing_says_so(which):
    empty = replace(made.mining, heads=made.mining.validation.assign(kind="neither", s_mono=np.nan, selected=False))
    figure = replace(empty, min_effect=np.nan).plot(which)
    assert not figure.data
    assert "No vector" in figure.layout.title.subtitle.text or "needs an ISV" in figure.layout.title.subtitle.text


def test_the_comparison_draws_each_score_and_its_interval_under_its_label():
    figure = made.search.plot()
    labels = figure.layout.annotations[2:]
    for point, label, row in zip(figure.data, labels, made.search.table.itertuples(), strict=True):
        (x,), (up,), (down,) = point.x, point.error_x.array, point.error_x.arrayminus
        assert (x - down, x, x + up) == pytest.approx((row.ci_low, row.score, row.ci_high))
        assert (label.yref, label.y) == (point.yaxis, point.y[0])
        assert label.text.startswith(f"<b>{point.name}</b> {row.score:.3f}")


def test_the_grid_crosses_a_cell_that_lost_too_much_of_the_quiz():
    settings = made.search.settings.model_copy(update={"min_capability": 0.9})
    grid = made.search.grid.assign(degraded=False, degraded_share=np.nan, capability=0.9)
    grid.loc[0, "capability"] = 15 / 24
    figure = replace(made.search, settings=settings, grid=grid).plot("grid")
    assert sum(len(trace.x) for trace in figure.data if getattr(trace, "mode", "") == "markers") == 1
    hover = [text for trace in figure.data if getattr(trace, "mode", "") == "text" for text in trace.hovertext]
    assert ("capability 62%" in hover[0], any("nan" in text for text in hover)) == (True, False)


def test_the_grid_gives_a_degraded_cell_no_colour_and_both_methods_one_scale():
    figure = made.search.plot("grid")
    grounds, maps = (traces(figure, type="heatmap")[i::2] for i in (0, 1))
    expected = made.search.grid.query("method == 'iti-rrf' and goal == 'suppress'").score.to_numpy(copy=True)
    expected[-1] = np.nan
    np.testing.assert_array_equal(maps[3].z.ravel(), expected)
    assert figure.layout.xaxis4.ticktext == ("-0.5", "-1", "-2")
    assert grounds[3].z.ravel().tolist() == [0] * 5 + [1]
    assert [one.coloraxis for one in maps] == ["coloraxis2"] * 2 + ["coloraxis4"] * 2
    promote, suppress = figure.layout.coloraxis2, figure.layout.coloraxis4
    sound = made.search.grid.query("goal == 'suppress' and not degraded").score
    assert (promote.reversescale, suppress.reversescale) == (False, True)
    assert (suppress.cmin, suppress.cmax) == (sound.min(), sound.max())
    (frame,) = traces(figure, mode="lines", xaxis="x4")
    assert (frame.x[:4].mean(), frame.y[:4].mean()) == (1, 1)


def test_the_patching_maps_have_no_tick_between_two_heads():
    figure = isv.Localization.load(Path(__file__).parents[1] / "results/format-1/localize").plot()
    assert [(axis.title.text, axis.dtick) for axis in (figure.layout.yaxis, figure.layout.yaxis2)] == [("Head", 1)] * 2


def test_the_gradient_is_labelled_wherever_it_shows():
    for method in ("gradient", "fast"):
        own = Synthetic(method=method)
        texts = [figure.to_json() for figure in (own.scores.plot(), own.search.plot(), own.search.plot("grid"))]
        texts += [text for one in (own.scores, own.scores[HEAD], own.search) for text in (repr(one), one._repr_html_())]
        assert {"small-alpha limit" in text for text in texts} == {method == "gradient"}


def test_notebook_reprs_show_a_table_and_keep_text_as_text():
    own = Synthetic(text=MARKUP)
    bundle = isv.steer(own.vectors, HEAD, alpha=-2.5)
    for result in (own.vectors, own.scores, own.mining, own.search, bundle):
        shown = result._repr_html_()
        assert ("<table" in shown, "&lt;img" in shown, "<img" in shown) == (True, True, False)
    assert "<td>-2.5</td>" in bundle._repr_html_()
    assert "The first 12 of 16 rows" in own.vectors._repr_html_()
    assert "your hook" in isv.Bundle([("name", print)])._repr_html_()


@pytest.mark.parametrize(
    ("result", "which", "cause"),
    [
        ("vectors", (9, 0), "out of range"),
        ("vectors", (-1, 0), "out of range"),
        ("scores", (9, 0), "not scored"),
        ("mining", "9.0", "not mined"),
        ("mining", "threshold", "overview, curves, thresholds"),
        ("search", "cells", "comparison, grid"),
    ],
)
def test_an_unknown_figure_is_refused(result, which, cause):
    with pytest.raises(InputError, match=cause):
        getattr(made, result).plot(which)
