"""The split and the cuts, against the gradient score and plain Hugging Face with hooks."""

import warnings

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.explain import readers
from isv_lens.analyses.explain.compute import Explainer
from isv_lens.analyses.explain.cuts import slopes_left
from isv_lens.analyses.explain.readers import Reader
from isv_lens.core.errors import ModelError, SlowRouteWarning
from tests.engine.test_runner import OTHERS
from tests.support import plain_paths, tiny
from tests.support.case import MIN_AUC, small_concept

HEAD = isv.Head(1, 2)
QUICK = {"downstream_auc": MIN_AUC, "paths": 2, "held_out": 4, "progress": False}


@pytest.fixture(autouse=True)
def one_random_set(monkeypatch):
    monkeypatch.setattr("isv_lens.analyses.explain.tracer.N_RANDOM", 1)


def allow_fused(case):
    if case.name == "gpt2":
        warnings.filterwarnings("ignore", ".*fused", SlowRouteWarning)


def names(rows):
    return list(zip(rows["reader"], rows["route"], strict=True))


def assert_parts_sum(explanation, model, vectors, concept, site):
    response = isv.RepresentationResponse(model, vectors, concept, explanation.settings.downstream_auc)
    whole, frame = response.spoof_scores([site], "gradient")[site], explanation.to_frame()
    for metric, rows in frame.groupby("metric"):
        first, second = rows[rows["step"] == 1].set_index(["reader", "route"])["slope"], rows[rows["step"] == 2]
        expected = whole.near_zero if metric == "spoof" else whole.behaviour
        assert first.sum() == pytest.approx(expected, rel=1e-4, abs=1e-7)
        onward = second.groupby(["via", "via_route"])["slope"].sum()
        assert len(onward) or first.abs().idxmax() == ("logits", "")
        assert onward.tolist() == pytest.approx(first[onward.index].tolist(), rel=1e-4, abs=1e-7)


def test_the_parts_sum_to_the_gradient_score_and_the_cuts_equal_plain_hooks(each):
    allow_fused(each)
    explanation = isv.explain(each.model, each.vectors, each.concept, HEAD, alpha=6, behaviour=False, **QUICK)
    assert_parts_sum(explanation, each.model, each.vectors, each.concept, HEAD)
    leading, held_out = explanation.to_frame().head(2), [row.prompt for row in each.concept.test[:4]]
    sample = each.plain, each.vectors.mu, HEAD, each.vectors.downstream_of(HEAD, MIN_AUC), each.questions, held_out
    expected = [plain_paths.spoof_left(*sample, 6, names(leading)[:n]) for n in (0, 2)]
    assert [explanation.totals["uncut"].item(), leading["cut"][1]] == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["gemma3", "olmo3"])
def test_any_mix_of_paths_is_cut_as_plain_hooks_cut_it(cases, name):
    case = cases(name)
    paths = [Reader(1, "mlp_in"), Reader(2, "q", 1), Reader(2, "k", 1), Reader(2, "v", 1), Reader(2, "v", 2)]
    paths += [Reader(2, "mlp_in"), Reader(3, "k", 0), Reader(3, "v", 3), Reader(3, "resid")]
    tracer = Explainer(case.model, case.vectors, case.concept, None, False, dict(QUICK)).tracer(HEAD.layer)
    sample, metric = tracer.samples["behaviour"][1], tracer.metric(HEAD, "behaviour")
    left = slopes_left(tracer.runner(sample.texts, HEAD), sample, metric, case.vectors.intervention(HEAD, 9), [paths])
    named = [tuple(path.columns.values())[:2] for path in paths]
    expected = plain_paths.behaviour_left(case.plain, case.vectors.mu, HEAD, case.concept.test[:4], 9, named)
    assert left.sum() / 4 == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_sets_that_share_their_lower_paths_are_cut_as_each_is_alone(case):
    tracer = Explainer(case.model, case.vectors, case.concept, None, False, dict(QUICK)).tracer(0)
    head, sample = isv.Head(0, 1), tracer.samples["spoof"][1]
    metric, runner = tracer.metric(head, "spoof"), tracer.runner(sample.texts, head)
    every, rng = readers.readers_after(tracer.lm, head, metric.last_attention), np.random.default_rng(0)
    drawn = [every[i] for i in rng.permutation(len(every))]
    cuts = [drawn[:2], drawn[:5], drawn[3:12], every]
    left = slopes_left(runner, sample, metric, case.vectors.intervention(head, 5), cuts).mean(0)
    held_out = [row.prompt for row in case.concept.test[:4]]
    given = case.plain, case.vectors.mu, head, case.vectors.downstream_of(head, MIN_AUC), case.questions, held_out, 5
    expected = [plain_paths.spoof_left(*given, [tuple(path.columns.values())[:2] for path in cut]) for cut in cuts[:3]]
    assert left.tolist() == pytest.approx([*expected, 0], rel=1e-3, abs=1e-5)


def test_each_part_is_what_cutting_its_path_removes_at_a_small_alpha(case):
    with torch.inference_mode():
        explanation = isv.explain(case.model, case.vectors, case.concept, HEAD, batch_tokens=700, **QUICK)
    assert_parts_sum(explanation, case.model, case.vectors, case.concept, HEAD)
    slopes = explanation.to_frame().query("metric == 'spoof' and step == 1").set_index(["reader", "route"])["slope"]
    sample = case.plain, case.vectors.mu, HEAD, case.vectors.downstream_of(HEAD, MIN_AUC), *[case.questions] * 2
    for path in [("2.0", "v"), ("2.3", "k"), ("3.1", "q"), ("mlp.1", "")]:
        left = plain_paths.spoof_left(*sample, 0.03, [path])
        assert slopes[path] == pytest.approx(slopes.sum() - left, rel=0.01, abs=2e-5)


def test_the_profile_and_the_positions_equal_plain_hugging_face(cases):
    case = cases("llama")
    explanation = isv.explain(case.model, case.vectors, case.concept, HEAD, behaviour=False, **QUICK)
    plain, mu = case.plain, case.vectors.mu
    write = plain.projections[1].weight.detach().unflatten(1, (4, -1))[:, 2] @ mu[HEAD]
    direction = isv.fit_vectors(case.model, case.concept, site="resid").mu[1, 0]
    cosine = torch.cosine_similarity(write, direction, 0).item()
    assert explanation.writes["cosine"].item() == pytest.approx(cosine, rel=1e-3)
    logits = plain.model.lm_head(plain.model.model.norm(write))
    ends = [*logits.topk(10).indices, *(-logits).topk(10).indices]
    assert explanation.tokens["token"].tolist() == [plain.tokenizer.decode(token) for token in ends]

    for side, rows in explanation.attention.groupby("side"):
        ids = min((plain.ids(row.prompt, getattr(row, side)[0]) for row in case.concept.train), key=len)
        pattern = plain.model(torch.tensor([ids]), output_attentions=True).attentions[1][0, 2, -1]
        np.testing.assert_allclose(rows["weight"], pattern.detach(), atol=1e-5)

    layers, heads = zip(*case.vectors.downstream_of(HEAD, MIN_AUC), strict=True)

    def products(alpha, where):
        z = torch.stack([plain.run(plain.ids(q), {HEAD: alpha * mu[HEAD]}, where)[0][:, -1] for q in case.questions])
        return (z * mu)[:, layers, heads].sum(-1)

    opening, closing = (len(plain.tokenizer.encode(text)) for text in ("<turn>user\n", "<end>\n<turn>assistant\n"))
    for column, where in {"question": slice(opening, 1 - closing), "last": slice(-1, None)}.items():
        slope = ((products(0.03, where) - products(-0.03, where)) / products(0, where).std(0)).mean() / 0.06
        assert explanation.totals[column].item() == pytest.approx(float(slope), rel=0.01, abs=2e-5)


@pytest.mark.parametrize("site", [isv.Mlp(1), isv.Resid(3)])
def test_other_kinds_of_site_are_split_too(case, site):
    vectors = isv.fit_vectors(case.model, case.concept, site=site.kind)
    explanation = isv.explain(case.model, vectors, case.concept, [site], behaviour=site.layer == 3, **QUICK)
    assert_parts_sum(explanation, case.model, vectors, case.concept, site)
    assert explanation.writes["cosine"].item() > (0.999 if site.kind == "resid" else 0)
    assert explanation.heads == (site,)
    assert len(explanation.figures()) == 1
    if site.kind == "resid":
        assert explanation.to_frame()[["reader", "cut"]].values.tolist() == [["logits", pytest.approx(0, abs=1e-6)]]


def test_the_parts_sum_in_the_choice_setting_too(case):
    vectors = isv.fit_vectors(case.model, case.concept, "choice", read="mean")
    explanation = isv.explain(case.model, vectors, case.concept, "2.0", **QUICK | {"paths": 1, "downstream_auc": 0})
    assert_parts_sum(explanation, case.model, vectors, case.concept, (2, 0))
    assert explanation.attention.groupby("side")["weight"].sum().tolist() == pytest.approx([1, 1])


def test_it_stays_near_fp32_in_bf16(case):
    full, half = (
        isv.explain(model, case.vectors, case.concept, HEAD, behaviour=False, **QUICK).paths.query("step == 1")["slope"]
        for model in (case.model, case.load(dtype="bfloat16"))
    )
    assert np.linalg.norm(half - full) < 0.15 * np.linalg.norm(full)


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore::isv_lens.core.errors.SlowRouteWarning")
@pytest.mark.parametrize("name", OTHERS)
def test_other_blocks_are_split_or_refused_in_one_line(name, tmp_path):
    model, concept = isv.load_model(tiny.save(tiny.random_model(OTHERS[name]()), tmp_path)), small_concept()
    vectors, options = isv.fit_vectors(model, concept), QUICK | {"downstream_auc": 0, "paths": 1, "behaviour": False}
    if name in ("opt", "gpt-neo"):
        with pytest.raises(ModelError, match=r"^This model has no separate inputs[^\n]*$"):
            isv.explain(model, vectors, concept, "0.1", **options)
    else:
        assert_parts_sum(isv.explain(model, vectors, concept, "0.1", **options), model, vectors, concept, (0, 1))


def test_parts_that_do_not_sum_are_refused(case, monkeypatch):
    def without_mlps(*args):
        return [reader for reader in readers.readers_after(*args) if reader.kind != "mlp_in"]

    monkeypatch.setattr("isv_lens.analyses.explain.tracer.readers_after", without_mlps)
    with pytest.raises(ModelError, match=r"Head 1\.2 cannot be explained: its readers' parts sum to"):
        isv.explain(case.model, case.vectors, case.concept, HEAD, **QUICK)
