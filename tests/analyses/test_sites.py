"""MLP outputs and the residual stream, against a plain Hugging Face model."""

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError, MismatchError
from tests.support.case import MIN_AUC

KINDS = ["mlp", "resid"]


def plain_mu(case, kind, position=-1):
    def mean(side):
        texts = [case.plain.ids(row.prompt, getattr(row, side)[0]) for row in case.concept.train]
        return torch.stack([case.plain.wide(ids, kind)[0][:, position] for ids in texts]).mean(0)

    return mean("positive") - mean("negative")


def plain_spoof(case, vectors, layer, alphas):
    downstream, kind = vectors.downstream_of(layer, MIN_AUC), vectors.shape.kind

    def products(alpha):
        edits = {layer: lambda x: x + alpha * vectors.mu[layer, 0]}
        z = torch.stack([case.plain.wide(case.plain.ids(q), kind, edits)[1][:, -1] for q in case.questions])
        return torch.stack([z[:, a, b] @ case.vectors.mu[a, b].double() for a, b in downstream], 1).numpy()

    s = products(0)
    return np.polyfit(alphas, [(products(a) - s).mean(0) / s.std(0, ddof=1) for a in alphas], 1)[0].mean()


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_scores_and_hooks_match_on_every_architecture(each, kind):
    vectors = isv.fit_vectors(each.model, each.concept, site=kind)
    torch.testing.assert_close(vectors.mu[:, 0].double(), plain_mu(each, kind), atol=1e-4, rtol=1e-3)
    assert torch.equal(vectors.readers.mu, each.vectors.mu)
    response = isv.RepresentationResponse(each.model, vectors, each.questions, MIN_AUC, alphas=[-2, 1])
    assert response.measure(1).spoof == pytest.approx(plain_spoof(each, vectors, 1, [-2, 1]), rel=2e-3, abs=1e-5)
    ids = each.plain.ids(each.questions[0])
    found = each.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=isv.steer(vectors, 1, 3))[0]
    expected = each.plain.wide(ids, kind, {1: lambda x: x + 3 * vectors.mu[1, 0]})[2]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_the_slope_at_small_alpha(case, kind):
    vectors = isv.fit_vectors(case.model, case.concept, site=kind)
    response = isv.RepresentationResponse(case.model, vectors, case.questions, MIN_AUC)
    scores = response.spoof_scores([0, 2, 3], "gradient", stability=True)
    for layer in (0, 2):
        assert scores[layer].spoof == pytest.approx(plain_spoof(case, vectors, layer, [-0.002, 0.002]), rel=0.02)
        assert 0 <= scores[layer].stability <= 1
    assert scores[3].verdict == "undefined"


def test_an_index_reads_that_token_and_a_labelled_prompt_gets_the_templates_end(case):
    vectors = isv.fit_vectors(case.model, case.concept, site="resid", read=-3)
    torch.testing.assert_close(vectors.mu[:, 0].double(), plain_mu(case, "resid", -3), atol=1e-4, rtol=1e-3)

    rows = [{"text": row.prompt, "label": i % 2} for i, row in enumerate(case.concept.train + case.concept.validation)]
    vectors = isv.fit_vectors(case.model, isv.load_concept(train=rows[:8], validation=rows[8:]), site="resid", read=-2)
    z = torch.stack([case.plain.wide(case.plain.ids(row["text"]), "resid")[0][:, -2] for row in rows[:8]])
    torch.testing.assert_close(vectors.mu[:, 0].double(), z[1::2].mean(0) - z[::2].mean(0), atol=1e-4, rtol=1e-3)
    with pytest.raises(InputError, match="shortest text"):
        isv.fit_vectors(case.model, case.concept, read=-999)
    with pytest.raises(InputError, match="negative index"):
        isv.fit_vectors(case.model, case.concept, read=0)


@pytest.mark.parametrize("kind", KINDS)
def test_generation_applies_operators_in_their_order(case, kind):
    vectors = isv.fit_vectors(case.model, case.concept, site=kind)
    mu, other = vectors.mu[1, 0], isv.fit_vectors(case.model, case.concept, site=kind, direction="random")

    def edit(x):
        x = x + 9 * other.mu[1, 0]
        return x + (5 - x @ mu)[:, None] * mu / (mu @ mu) + 2 * mu

    expected = []
    for question in case.questions[:3]:
        ids = case.plain.ids(question)
        for _ in range(6):
            ids.append(int(case.plain.wide(ids, kind, {1: edit})[2][-1].argmax()))
        expected.append(case.plain.tokenizer.decode(ids[-6:]).strip())
    bundle = isv.steer(other, 1, 9) + isv.clamp(vectors, 1, 5) + isv.steer(vectors, 1, 2)
    assert isv.generate(case.model, case.questions[:3], bundle, max_new_tokens=6) == expected


def test_layers_are_mined_stored_and_drawn(case, tmp_path):
    vectors = isv.Vectors.load(isv.fit_vectors(case.model, case.concept, site="resid").save(tmp_path / "v"))
    assert vectors.readers.digest == case.vectors.digest
    options = {"alphas": [-0.2, -0.1, 0.1, 0.2], "min_auc": 0, "downstream_auc": MIN_AUC, "min_effect": 0}
    found = isv.Mining.load(isv.mine(case.model, vectors, case.concept, [0, 2], **options).save(tmp_path / "m"))
    assert found.validation[["site", "layer"]].to_numpy().tolist() == [["resid", 0], ["resid", 2]]
    assert found.plot(2).layout.title.text.count("resid.2") == 1
    scores = isv.RepresentationResponse(case.model, vectors, case.questions, MIN_AUC).spoof_scores("0,resid.1")
    assert isv.SpoofScores.load(scores.save(tmp_path / "s"))[1].head.title == "resid.1"
    assert "resid.1" in str(scores.plot().data[0].hovertext)
    bundle = isv.load_bundle(isv.iti(vectors, 2, 1.5).save(tmp_path / "b"))
    assert [name for name, _ in bundle] == [f"blocks.{site.layer}.hook_resid_post" for site in sorted(vectors.top(2))]


def test_a_site_of_another_kind_is_refused(case, cases):
    vectors = isv.fit_vectors(case.model, case.concept, site="resid")
    with pytest.raises(InputError, match="readers"):
        isv.record_inner_products(vectors, vectors.downstream_of(0, MIN_AUC))
    for wrong in (isv.Resid(1), 1, "resid.1"):
        with pytest.raises(InputError, match="not a head"):
            isv.steer(case.vectors, wrong)
    for wrong in (isv.Mlp(1), "1.0", "mlp.1", 1.5):
        with pytest.raises(InputError, match="not a resid site"):
            isv.steer(vectors, wrong)
    with pytest.raises(InputError, match="names a head"):
        isv.steer(vectors, (1, 2))
    with pytest.raises(MismatchError):
        isv.generate(cases("llama").model, "Why?", isv.steer(vectors, 1))
