import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError, MismatchError
from tests.support.case import MIN_AUC

Z = "blocks.1.attn.hook_z"


@pytest.fixture
def tokens(case):
    return isv.tokenize(case.model, case.questions[0])


def test_steering_and_recording_take_one_pass(each):
    heads, steered = [(3, 0), (2, 1), (3, 2)], [(1, 3), (1, 0), (0, 0)]
    tokens, probe = (
        isv.tokenize(each.model, each.questions[0]),
        isv.record_inner_products(each.vectors, heads),
    )
    logits = each.model.run_with_hooks(tokens, fwd_hooks=isv.steer(each.vectors, steered, alpha=5) + probe)
    z, expected = each.plain.run(tokens[0].tolist(), each.offsets(steered, 5))
    torch.testing.assert_close(logits[0], expected, atol=1e-4, rtol=1e-4)
    products = (z[:, -1] * each.vectors.mu).sum(-1)
    torch.testing.assert_close(
        probe.values.double(), torch.stack([products[h] for h in heads])[None], atol=1e-4, rtol=1e-4
    )


def test_bundles_add_to_lists_from_either_side_and_keep_their_order(case, tokens):
    seen = []
    mine = [(Z, lambda z, hook: seen.append(z))]
    case.model.run_with_hooks(tokens, fwd_hooks=mine + isv.steer(case.vectors, (1, 2), 3) + mine)
    before, after = seen
    expected = torch.zeros_like(before)
    expected[:, :, 2] = 3 * case.vectors.mu[1, 2]
    torch.testing.assert_close(after - before, expected)


def test_a_bundle_works_beside_run_with_cache_and_under_autograd(case, tokens):
    bundle, probe = (
        isv.steer(case.vectors, (1, 2), 3),
        isv.record_inner_products(case.vectors, (3, 0), detach=False),
    )
    with case.model.hooks(fwd_hooks=bundle + probe):
        _, cache = case.model.run_with_cache(tokens)
    expected = case.plain.run(tokens[0].tolist(), case.offsets([(1, 2)], 3))[0]
    torch.testing.assert_close(cache[Z][0].double(), expected[1], atol=1e-4, rtol=1e-4)

    scale = torch.ones((), requires_grad=True)
    case.model.run_with_hooks(tokens, fwd_hooks=[(Z, lambda z, hook: z * scale), *bundle, *probe])
    assert torch.autograd.grad(probe.values.sum(), scale)[0] != 0


def test_steering_scales_and_nothing_else_does(case):
    bundle = isv.iti(case.vectors, 3, 2.0)
    for scaled in (bundle * -0.5, -0.5 * bundle, np.float64(-0.5) * bundle, -bundle * 0.5):
        torch.testing.assert_close(scaled.offsets, isv.iti(case.vectors, 3, -1.0).offsets)
    torch.testing.assert_close((bundle + bundle).offsets, 2 * bundle.offsets)
    for other in (isv.record_inner_products(case.vectors, (0, 0)), [(Z, print)]):
        with pytest.raises(InputError, match="Only steering"):
            2 * (bundle + other)


def test_iti_steers_the_top_heads_alone(case):
    expected = torch.zeros_like(case.vectors.mu)
    for head in case.vectors.top(5):
        expected[head] = 1.5 * case.vectors.mu[head]
    torch.testing.assert_close(isv.iti(case.vectors, 5, 1.5).offsets, expected)
    with pytest.raises(InputError, match="only 16 heads"):
        isv.iti(case.vectors, 17, 1)


def test_iti_rrf_needs_these_vectors_scores_for_every_head(case):
    scores = case.response().spoof_scores(case.vectors.top(2), "gradient")
    with pytest.raises(InputError, match="never scored"):
        isv.iti_rrf(case.vectors, scores, 3, 1)
    with pytest.raises(MismatchError, match="other vectors"):
        isv.iti_rrf(isv.fit_vectors(case.model, case.concept, read="mean"), scores, 2, 1)


def test_a_bundle_is_the_same_after_saving(case, tokens, tmp_path):
    scores = isv.RepresentationResponse(case.model, case.vectors, case.questions, MIN_AUC).spoof_scores(
        case.vectors.top(4)
    )
    bundle = isv.iti_rrf(case.vectors, scores, 4, 2) + isv.steer(case.vectors, "0.1", -3, positions="last")
    bundle.save(tmp_path / "v1.5")
    loaded = isv.load_bundle(tmp_path / "v1.5")
    with bundle.on(case.model):
        expected = case.model(tokens)
    with loaded.on(case.model):
        assert torch.equal(case.model(tokens), expected)
    assert repr(loaded) == repr(bundle)
    assert "last positions: 0.1 by -3" in repr(loaded)
    with pytest.raises(InputError, match="one position mode"):
        _ = loaded.offsets
    with pytest.raises(InputError, match="Only steering can be saved"):
        (bundle + [(Z, print)]).save(tmp_path / "other")


def test_a_probe_holds_only_the_latest_whole_pass(case, tokens):
    probe = isv.record_inner_products(case.vectors, [(0, 0), (3, 1)], every_token=True)
    with pytest.raises(InputError, match="Nothing is recorded"):
        _ = probe.values
    for length in (9, 4):
        case.model.run_with_hooks(tokens[:, :length].repeat(2, 1), fwd_hooks=probe)
        assert probe.values.shape == (2, length, 2)
    expected = case.plain.run(tokens[0, :4].tolist())[0][3, :, 1].float() @ case.vectors.mu[3, 1]
    torch.testing.assert_close(probe.values[0, :, 1], expected, atol=1e-4, rtol=1e-4)
    case.model.run_with_hooks(tokens, fwd_hooks=probe, stop_at_layer=2)
    with pytest.raises(InputError, match="Nothing is recorded"):
        _ = probe.values


def test_another_model_is_refused(case, cases):
    bundle, llama = isv.steer(case.vectors, (0, 0)), cases("llama").model
    with pytest.raises(MismatchError, match="activation has the shape"):
        llama.run_with_hooks("Hm?", fwd_hooks=bundle)
    with pytest.raises(MismatchError, match="transfer"), bundle.on(cases("qwen3").model):
        pass
    with bundle.on(cases("qwen3").model, transfer=True) as model:
        assert model("Hm?").isfinite().all()


def test_bundles_sum_subtract_and_divide(case):
    one, other = isv.steer(case.vectors, (1, 0), 2), isv.steer(case.vectors, (2, 1), 4)
    torch.testing.assert_close((sum([one, other]) - other / 2).offsets, one.offsets + other.offsets / 2)
