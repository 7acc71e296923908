"""Every architecture against a separately loaded Hugging Face model. A fall back to the plain route fails."""

import numpy as np
import pytest
import torch

import isv_lens as isv
from tests.support.case import MIN_AUC

HEADS = [(0, 1), (2, 3)]


def test_vectors_and_auc_equal_plain_hugging_face(each):
    mu, auc = each.plain.vectors(each.concept.train, each.concept.validation)
    torch.testing.assert_close(each.vectors.mu.double(), mu, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(each.vectors.auc, auc.double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("head", HEADS)
def test_all_three_methods_equal_plain_hugging_face(each, head):
    alphas, response = list(range(-10, 11)), each.response()
    downstream = each.vectors.downstream_of(head, MIN_AUC)
    exact, fast, gradient = (response.spoof_scores(head, method)[head] for method in ("exact", "fast", "gradient"))
    kappa = each.plain.kappa(each.vectors.mu, each.questions, head, downstream, alphas)
    expected = np.polyfit(alphas, kappa, 1)[0].mean()

    assert exact.downstream == downstream
    np.testing.assert_allclose(exact.curves.kappa, kappa, atol=1e-4, rtol=1e-4)
    assert exact.spoof == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert fast.spoof == pytest.approx(expected, rel=0.05, abs=0.1 * (exact.ci_high - exact.ci_low))
    assert fast.ci_low <= expected <= fast.ci_high
    difference = each.plain.spoof(each.vectors.mu, each.questions, head, downstream, [-0.02, 0.02])
    assert gradient.spoof == pytest.approx(difference, rel=2e-3, abs=5e-5)


@pytest.mark.parametrize("positions", ["all", "prompt", "last", "generated"])
def test_cached_batched_text_equals_uncached_plain_text(each, positions):
    heads, prompts = [(0, 2), (2, 0)], [*each.questions[:2], "Hm?"]
    bundle = isv.steer(each.vectors, heads, 12, positions=positions)
    expected = [each.plain.text(prompt, 12, each.offsets(heads, 12), positions) for prompt in prompts]
    assert isv.generate(each.model, prompts, bundle, max_new_tokens=12) == expected
    assert isv.generate(each.model, prompts[::-1], bundle, max_new_tokens=12, batch_tokens=1) == expected[::-1]


def test_everything_runs_in_bf16_and_stays_near_fp32(each):
    model = each.load(dtype="bfloat16")
    vectors = isv.fit_vectors(model, each.concept)
    assert vectors.mu.dtype == torch.float32
    assert (vectors.mu - each.vectors.mu).norm() < 0.1 * each.vectors.mu.norm()
    full = each.response().spoof_scores(HEADS, "exact")
    # The fp32 vectors are accepted, because the fingerprint does not depend on the dtype.
    for method in ("exact", "fast", "gradient"):
        half = each.response(model).spoof_scores(HEADS, method, stability=True)
        assert np.isfinite(half.to_frame()[["spoof", "ci_low", "stability"]]).all(axis=None)
        if method != "gradient":
            assert [r.spoof for r in half] == pytest.approx([r.spoof for r in full], rel=0.2, abs=0.01)
    assert len(isv.generate(model, each.questions[:2], isv.iti(vectors, 4, 1), max_new_tokens=3)) == 2


def test_hook_z_is_the_input_of_the_output_projection(each):
    tokens = isv.tokenize(each.model, each.questions[0])
    assert tokens[0].tolist() == each.plain.ids(each.questions[0])
    _, cache = each.model.run_with_cache(tokens)
    found = torch.stack([cache[f"blocks.{layer}.attn.hook_z"][0] for layer in range(4)])
    torch.testing.assert_close(found.double(), each.plain.run(tokens[0].tolist())[0], atol=1e-4, rtol=1e-4)
