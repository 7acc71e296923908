"""Heads of several widths, recurrent layers, sinks and scaled blocks, against plain Hugging Face and on short cuts."""

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError, ModelError, SlowRouteWarning
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import SITES
from isv_lens.engine import BatchRunner, Patcher, steppers
from isv_lens.engine.contrasts import Patch
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.models.planning import plan_model
from tests.engine.test_patching import CONTRASTS, expected
from tests.support import tiny
from tests.support.case import MIN_AUC, small_concept
from tests.support.families import tiny_config
from tests.support.plain import Plain

pytestmark = pytest.mark.bridge
LAYERS = {"gemma4": ((4, 8), (4, 16)) * 3, "qwen3.5": ((0, 0), (4, 16)) * 3}
HEADS = {"gemma4": [(2, 1), (3, 2)], "qwen3.5": [(1, 1), (3, 2)]}  # Gemma's last two layers read these layers' keys


@pytest.fixture(params=["gemma4", "gemma4-moe", "qwen3.5", "gpt-oss", "granite"])
def new(request, cases):
    return cases(request.param)


@pytest.fixture(params=LAYERS)
def unlike(request, cases):
    return cases(request.param)


def test_vectors_equal_plain_hugging_face(new):
    mu, auc = new.plain.vectors(new.concept.train, new.concept.validation)
    torch.testing.assert_close(new.vectors.mu.double(), mu, atol=2e-5, rtol=1e-4)
    auc = auc.double().masked_fill(~mu.any(-1), torch.nan)
    torch.testing.assert_close(new.vectors.auc, auc, atol=1e-6, rtol=0, equal_nan=True)
    assert plan_model(new.folder).shape == new.vectors.shape


def test_spoof_scores_equal_plain_hugging_face(new):
    heads, alphas = HEADS.get(new.name, [(2, 1)]), [-3, 4]
    exact, gradient = (new.response(alphas=alphas).spoof_scores(heads, method) for method in ("exact", "gradient"))
    for head in heads:
        plain = new.vectors.mu, new.questions, head, new.vectors.downstream_of(head, MIN_AUC)
        assert exact[head].spoof == pytest.approx(new.plain.spoof(*plain, alphas), rel=1e-3, abs=1e-5)
    assert gradient[head].spoof == pytest.approx(new.plain.spoof(*plain, [-0.01, 0.01]), rel=5e-3, abs=1e-4)


def test_cached_batched_text_equals_uncached_plain_text(new):
    heads = [*HEADS.get(new.name, [(2, 1)]), (new.vectors.shape.n_layers - 1, 0)]
    prompts, bundle = [*new.questions[:7], "Hm?"], isv.steer(new.vectors, heads, 40, positions="prompt")
    found = isv.generate(new.model, prompts, bundle, max_new_tokens=6)
    assert found[-2:] == [new.plain.text(prompt, 6, new.offsets(heads, 40), "prompt") for prompt in prompts[-2:]]
    assert found[-2:] != isv.generate(new.model, prompts[-2:], max_new_tokens=6)


def test_recurrent_layers_get_rows_of_their_own_and_padding_only_where_it_is_exact(cases, monkeypatch):
    case, lengths = cases("qwen3.5"), []
    runner = BatchRunner(ModelAdapter(case.model), [Text((5, 6, 7))])
    assert not runner.route.packs
    assert runner.residuals(3).layer == 3
    prompts, start = ["Hm?", case.questions[0], "Hm!"], steppers.CachedStepper.start
    padded = isv.generate(case.model, prompts, max_new_tokens=4)

    def noting(self, prompts, *rest):
        lengths.append({len(prompt) for prompt in prompts})
        return start(self, prompts, *rest)

    monkeypatch.setattr(steppers.CachedStepper, "start", noting)
    monkeypatch.setattr("isv_lens.models.layers._RESTING", set())
    assert isv.generate(case.load(), prompts, max_new_tokens=4) == padded
    assert {len(batch) for batch in lengths} == {1}


@pytest.mark.parametrize("kind", ["mlp", "resid"])
def test_the_other_sites_are_read_and_steered_in_every_layer(unlike, kind):
    vectors, plain, lm = (
        isv.fit_vectors(unlike.model, unlike.concept, site=kind),
        unlike.plain,
        ModelAdapter(unlike.model),
    )
    assert (vectors.shape.n_sites, vectors.readers.shape.layers) == (6, LAYERS[unlike.name])
    sites, ids = vectors.shape.all_heads(), plain.ids("Hm?")
    runner = BatchRunner(lm, [Text(tuple(ids)), Text(tuple(ids[:4]))])
    for layer in (0, 4):
        found = runner.read(vectors.readout(sites[layer:]), [[vectors.intervention(sites[layer], 3)]])[0, 0]
        wide = plain.wide(ids, kind, {layer: lambda x, layer=layer: x + 3 * vectors.mu[layer, 0]})[0]
        torch.testing.assert_close(
            found.double(), (wide[:, -1] * vectors.mu[:, 0]).sum(-1)[layer:], atol=1e-4, rtol=1e-3
        )


@pytest.mark.parametrize("kind", ["head", "resid"])
def test_patches_equal_plain_hugging_face(unlike, kind):
    layer = HEADS[unlike.name][0][0] + 2
    patcher, patch = Patcher(ModelAdapter(unlike.model), CONTRASTS, kind), Patch(SITES[kind](layer, 0), 0)
    np.testing.assert_allclose(
        patcher.patch([patch])[0], [expected(unlike, one, patch) for one in CONTRASTS], atol=1e-4
    )
    up, down = (expected(unlike, CONTRASTS[0], patch, step) for step in (0.005, -0.005))
    assert patcher.attribute(float)[layer, 0, 0, 0] == pytest.approx((up - down) / 0.01, rel=1e-2, abs=3e-4)


def test_results_hold_only_heads_that_exist_and_come_back_from_their_files(unlike, tmp_path):
    vectors = isv.Vectors.load(unlike.vectors.save(tmp_path / "vectors"))
    heads = [(layer, head) for layer, (count, _) in enumerate(LAYERS[unlike.name]) for head in range(count)]
    assert vectors.shape == ModelAdapter(unlike.model).shape
    assert sorted(vectors.top(99)) == list(vectors.discriminative(0)) == heads
    assert vectors.to_frame()[["layer", "head"]].to_numpy().tolist() == list(map(list, heads))
    assert np.isfinite(vectors.plot().data[0].z).sum() == len(heads)
    assert f"of {len(heads)} heads" in vectors.summary()
    scores = unlike.response().spoof_scores(HEADS[unlike.name], stability=True)
    assert isv.SpoofScores.load(scores.save(tmp_path / "scores")).shape == vectors.shape

    bundle = isv.load_bundle(isv.steer(vectors, HEADS[unlike.name], 5).save(tmp_path / "bundle"))
    offsets, probe = unlike.offsets(HEADS[unlike.name], 5), isv.record_inner_products(vectors, heads)
    assert all(torch.equal(bundle.offsets[head], offset) for head, offset in offsets.items())
    ids = unlike.plain.ids("Hm?")
    z, logits = unlike.plain.run(ids, offsets)
    with (bundle + probe).on(unlike.model):
        torch.testing.assert_close(unlike.model(torch.tensor([ids]))[0], logits, atol=1e-4, rtol=1e-4)
    products = torch.stack([z[layer, -1, head].float() @ vectors.mu[layer, head] for layer, head in heads])
    torch.testing.assert_close(probe.values[0], products, atol=1e-4, rtol=1e-4)


def test_other_directions_have_each_heads_own_width(cases):
    case, widths = cases("gemma4"), {}

    def mean_difference(positive, negative, site):
        widths[site.layer] = positive.shape[1]
        return positive.mean(0) - negative.mean(0)

    def fit(direction):
        return isv.fit_vectors(case.model, case.concept, direction=direction)

    torch.testing.assert_close(fit(mean_difference).mu, case.vectors.mu, atol=1e-5, rtol=1e-4)
    assert list(widths.values()) == [8, 16] * 3
    assert fit("random").vector("0.1").norm() == pytest.approx(float(case.vectors.mu[0, 1].norm()), rel=1e-4)
    assert fit({(0, 1): torch.ones(8)}).mu[0, 1].tolist() == [1] * 8 + [0] * 8
    with pytest.raises(InputError, match="zero outside the heads; layer 0 has 4, 8 wide"):
        fit(torch.ones(6, 4, 16))


def test_a_head_in_a_recurrent_layer_is_refused(cases):
    with pytest.raises(InputError, match=r"Head 2\.0 does not exist: .* only in layers 1, 3, 5\.$"):
        isv.steer(cases("qwen3.5").vectors, "2.0")


def test_latent_attention_is_cut_into_its_own_heads(tmp_path):
    from transformer_lens import TransformerBridge

    folder, concept = tiny.save(tiny.random_model(tiny_config("deepseek_v3")), tmp_path), small_concept()
    mu = Plain(folder).vectors(concept.train, concept.validation)[0]
    torch.testing.assert_close(isv.fit_vectors(isv.load_model(folder), concept).mu.double(), mu, atol=2e-5, rtol=1e-4)
    with pytest.raises(ModelError, match="cuts the heads in the wrong places"):
        isv.fit_vectors(TransformerBridge.boot_transformers(str(folder), device="cpu"), concept)


def test_a_bridge_that_cannot_run_is_refused_as_it_loads(tmp_path):
    config = tiny_config("granitemoehybrid")
    config.position_embedding_type = None  # TransformerLens then expects a rotary embedding
    with pytest.raises(ModelError, match="TransformerLens cannot wrap"):
        isv.load_model(tiny.save(tiny.random_model(config), tmp_path))


def test_blocks_that_return_tuples_resume_on_the_copy(tmp_path):
    folder = tiny.save(tiny.random_model(tiny_config("falcon_h1")), tmp_path)
    runner, ids = BatchRunner(ModelAdapter(isv.load_model(folder)), [Text((5, 6, 7))]), [5, 6, 7]
    found = runner.read(Readout((isv.Head(3, 0),)), [[Intervention(isv.Head(2, 1), torch.ones(8), 1.0)]])
    z = Plain(folder).run(ids, {(2, 1): torch.ones(8)})[0]
    torch.testing.assert_close(found[0, 0, 0].double(), z[3, -1, 0], atol=1e-5, rtol=1e-4)
    assert runner.residuals(2).layer == 2


def test_the_plain_route_gives_the_same(unlike):
    head = HEADS[unlike.name][0]
    fast = unlike.response().spoof_scores(head, "gradient", extras=False)[head].spoof
    with unlike.model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]), pytest.warns(SlowRouteWarning):
        slow = unlike.response().spoof_scores(head, "gradient", extras=False)[head].spoof
    assert slow == pytest.approx(fast, rel=1e-3)
