import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import isv_lens as isv
from tests.support.case import small_concept
from tests.support.plain import Plain


@pytest.mark.bridge
def test_smollm2_matches_the_reference_values(smol, shared):
    folder = shared / "reference"
    expected = json.loads((folder / "expected.json").read_text())
    concept = isv.load_concept(train=folder / "train.jsonl", validation=folder / "validation.jsonl")
    vectors = isv.fit_vectors(smol, concept)
    # One head's vector has a norm of 3e-6, and rounding decides the order of its projections.
    alive = (vectors.mu.norm(dim=-1) > 1e-5).numpy()
    assert alive.sum() >= 269
    np.testing.assert_allclose(vectors.auc.numpy()[alive], np.array(expected["auc"])[alive], atol=1e-6)
    np.testing.assert_allclose(vectors.auc, expected["auc"], atol=0.02)

    heads = {(head["layer"], head["head"]): head for head in expected["heads"]}
    response = isv.RepresentationResponse(smol, vectors, concept.validation)
    fast = response.spoof_scores(heads, "fast", extras=False)
    for head, values in heads.items():
        assert vectors.mu[head].norm() == pytest.approx(values["mu_norm"], rel=1e-4)
        assert len(fast[head].downstream) == values["n_downstream"]
        assert fast[head].spoof == pytest.approx(values["spoof"], rel=0.05)
        # Early heads cost the most, so two are measured at only a few alphas.
        alphas = range(-10, 11, 1 if head in sorted(heads)[2:] else 10)
        (exact,) = response.sweep([head], "exact", extras=False, alphas_of={isv.Head(*head): alphas})
        kappa = values["mean_kappa"][:: alphas.step]
        np.testing.assert_allclose(exact.curves.kappa.mean(1), kappa, rtol=1e-3, atol=1e-4)
        assert alphas.step > 1 or exact.spoof == pytest.approx(values["spoof"], rel=1e-3)
    assert len(vectors.provenance.model.revision) == 40


def _users_own_gpt2(how):
    import transformer_lens

    if how == "bridge":
        return transformer_lens.TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    return transformer_lens.HookedTransformer.from_pretrained("gpt2", device="cpu")


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("bridge", marks=pytest.mark.bridge),
        pytest.param("processed", marks=pytest.mark.hooked),
    ],
)
def test_gpt2_with_real_weights_equals_plain_hugging_face(how):
    model, plain, concept = _users_own_gpt2(how), Plain("openai-community/gpt2"), small_concept()
    concept = replace(concept, train=concept.train[:4])
    vectors = isv.fit_vectors(model, concept)
    mu, auc = plain.vectors(concept.train, concept.validation)
    torch.testing.assert_close(vectors.mu.double(), mu, atol=1e-4, rtol=1e-4)
    assert (vectors.auc - auc).abs().mean() < 1e-3

    head, alphas, questions = (7, 3), [-4, 2], [row.prompt for row in concept.validation]
    response = isv.RepresentationResponse(model, vectors, questions, 0.7, alphas=alphas)
    downstream = vectors.downstream_of(head, 0.7)
    assert response.measure(head).spoof == pytest.approx(plain.spoof(mu, questions, head, downstream, alphas), rel=1e-4)
    slope = plain.spoof(mu, questions, head, downstream, [-0.05, 0.05])
    assert response.spoof_scores(head, "gradient")[head].spoof == pytest.approx(slope, rel=5e-3)
    texts = isv.generate(model, questions[:2], isv.steer(vectors, head, 5), max_new_tokens=4)
    assert texts == [plain.text(question, 4, {head: 5 * mu[head]}) for question in questions[:2]]
