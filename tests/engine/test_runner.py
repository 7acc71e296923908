from weakref import WeakValueDictionary

import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import ModelError, SlowRouteWarning
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import Point
from isv_lens.engine import BatchRunner, measurements, routes, steppers, tree_attention
from isv_lens.engine.packing import pack
from isv_lens.engine.passes import Pass
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from tests.support import tiny
from tests.support.case import MIN_AUC, small_concept
from tests.support.plain import Plain

tokens = st.lists(st.integers(5, 6), max_size=12).map(tuple)
modes = st.sampled_from(["all", "prompt", "last", "generated"])


@settings(max_examples=25)
@given(
    st.lists(st.builds(Text, tokens.filter(bool), tokens), min_size=1, max_size=5),
    modes,
    st.integers(0, 3),
    st.integers(1, 200),
)
def test_any_texts_and_steering_read_as_on_plain_hugging_face(cases, texts, positions, layer, budget):
    case = cases("gemma3")
    lm, head = ModelAdapter(case.model), isv.Head(layer, 1)
    steerings = [[case.vectors.intervention(head, alpha, positions)] for alpha in (3, -2)]
    found = BatchRunner(lm, texts, budget).read(Readout(lm.shape.all_heads()[4 * layer :]), steerings)
    for alpha, values in zip((3, -2), found, strict=True):
        for text, value in zip(texts, values, strict=True):
            n = len(text.prompt)
            where = {
                "all": slice(None),
                "prompt": slice(n),
                "last": slice(n - 1, n),
                "generated": slice(n, None),
            }
            z = case.plain.run(list(text.tokens), case.offsets([head], alpha), where[positions])[0]
            torch.testing.assert_close(value.double(), z[layer:, -1].flatten(0, 1), atol=1e-4, rtol=1e-4)


def test_a_lower_layer_after_a_higher_one_starts_again(case):
    texts, readout = (
        [Text(tuple(case.plain.ids(q))) for q in case.questions],
        case.vectors.readout((isv.Head(3, 0),)),
    )
    steerings = {layer: [[case.vectors.intervention(isv.Head(layer, 0), 5)]] for layer in (2, 1)}
    reused = BatchRunner(ModelAdapter(case.model), texts)
    for steering in steerings.values():
        assert torch.equal(
            reused.read(readout, steering), BatchRunner(ModelAdapter(case.model), texts).read(readout, steering)
        )


@pytest.mark.bridge
def test_the_copy_holds_no_second_copy_of_the_weights(each):
    route = routes.PackedRoute(ModelAdapter(each.model))
    copy = route._copy.model
    own = {weight.data_ptr() for weight in each.model.original_model.parameters()}
    assert set() < {weight.data_ptr() for weight in copy.parameters()} <= own
    assert not any("transformer_lens" in type(module).__module__ for module in copy.modules())


@pytest.mark.bridge
def test_a_short_cut_that_disagrees_is_reported_and_not_taken(case, monkeypatch):
    expected = case.response().measure((1, 1)).spoof
    monkeypatch.setattr(tree_attention, "_window", lambda *_: None)
    with pytest.warns(SlowRouteWarning, match="disagrees"):
        assert case.response(case.load()).measure((1, 1)).spoof == pytest.approx(expected, rel=1e-4)


@pytest.mark.bridge
def test_the_check_runs_again_for_longer_texts(case, monkeypatch):
    monkeypatch.setattr(tree_attention, "_window", lambda *_: None)
    lm = ModelAdapter(case.load())
    assert BatchRunner(lm, [Text((5, 6, 7))]).route.packs
    with pytest.warns(SlowRouteWarning, match="disagrees"):
        assert not BatchRunner(lm, [Text(tuple(range(5, 40)))]).route.packs


def test_hooks_on_the_model_take_effect(case):
    def silence(z, hook):
        return z * 0

    with (
        case.model.hooks(fwd_hooks=[("blocks.1.attn.hook_z", silence)]),
        pytest.warns(SlowRouteWarning, match="hooks"),
    ):
        mu = isv.fit_vectors(case.model, case.concept).mu
    assert not mu[1].any()
    torch.testing.assert_close(mu[0], case.vectors.mu[0], atol=1e-5, rtol=1e-4)


SMALL = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OTHERS = {
    "gemma2": lambda: hf.Gemma2Config(**tiny.SIZES, head_dim=8, sliding_window=tiny.WINDOW, attn_logit_softcapping=1.0),
    "mistral": lambda: hf.MistralConfig(**tiny.SIZES, sliding_window=tiny.WINDOW),
    "pythia": lambda: hf.GPTNeoXConfig(**SMALL, num_hidden_layers=3, intermediate_size=48),
    "gpt-neo": lambda: hf.GPTNeoConfig(
        **SMALL, num_layers=4, attention_types=[[["global", "local"], 2]], window_size=tiny.WINDOW
    ),
    "bloom": lambda: hf.BloomConfig(**SMALL, n_layer=3),
    "opt": lambda: hf.OPTConfig(**SMALL, num_hidden_layers=3, ffn_dim=48, word_embed_proj_dim=32),
    "phi3": lambda: hf.Phi3Config(**tiny.SIZES),
    "mixtral": lambda: hf.MixtralConfig(**tiny.SIZES, num_local_experts=3),
}


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore::isv_lens.core.errors.SlowRouteWarning")
@pytest.mark.parametrize("name", OTHERS)
def test_other_decoders_may_be_slow_but_are_right(name, tmp_path):
    folder, concept = tiny.save(tiny.random_model(OTHERS[name]()), tmp_path), small_concept()
    model, plain, questions = (
        isv.load_model(folder),
        Plain(folder),
        [row.prompt for row in concept.validation],
    )
    vectors = isv.fit_vectors(model, concept)
    torch.testing.assert_close(
        vectors.mu.double(), plain.vectors(concept.train, concept.validation)[0], atol=1e-5, rtol=1e-4
    )
    response = isv.RepresentationResponse(model, vectors, questions, 0.0, alphas=[-0.02, 0.02])
    expected = plain.spoof(vectors.mu, questions, (1, 0), vectors.downstream_of((1, 0), 0.0), [-0.02, 0.02])
    for method in ("exact", "gradient"):
        assert response.spoof_scores((1, 0), method)[1, 0].spoof == pytest.approx(expected, rel=5e-3, abs=5e-5)
    assert isv.generate(model, questions[:2], max_new_tokens=6) == [plain.text(q, 6) for q in questions[:2]]


def _limit(monkeypatch, owner, name, too_large):
    original = getattr(owner, name)

    def limited(*args, **options):
        if too_large(*args, **options):
            raise torch.OutOfMemoryError
        return original(*args, **options)

    monkeypatch.setattr(owner, name, limited)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_batches_shrink_when_memory_runs_out(case, monkeypatch, method):
    expected = case.response().spoof_scores((1, 1), method)[1, 1].spoof
    _limit(monkeypatch, Pass, "run", lambda self, *_, copies=1, **__: copies * len(self.batch.tokens) > 150)
    assert case.response().spoof_scores((1, 1), method)[1, 1].spoof == pytest.approx(expected, rel=1e-4)
    _limit(monkeypatch, Pass, "run", lambda *_, **__: True)
    with pytest.raises(ModelError, match="out of memory on a single text"):
        case.response().spoof_scores((1, 1), method)


@pytest.mark.parametrize("method", ["exact", "fast"])
def test_without_room_for_residuals_none_is_kept_and_scores_stay(case, monkeypatch, method):
    questions, heads = [f"{question} {i}" for question in case.questions for i in range(2)], [(1, 1), (2, 0)]
    response = isv.RepresentationResponse(case.model, case.vectors, questions, MIN_AUC, batch_tokens=100)
    expected, held, run = response.spoof_scores(heads, method).to_frame(), [], Pass.run

    def noting(self, *arguments, **options):
        held.append(len(alive))
        return run(self, *arguments, **options)

    def tracked(*arguments, resume=routes.resume):
        if start := resume(*arguments):
            alive[id(start.residual)] = start.residual
        return start

    alive = WeakValueDictionary()
    monkeypatch.setattr("isv_lens.engine.runner.residual_budget", lambda lm: 0)
    monkeypatch.setattr("isv_lens.engine.runner.resume", tracked)
    monkeypatch.setattr(Pass, "run", noting)
    pd.testing.assert_frame_equal(response.spoof_scores(heads, method).to_frame(), expected, rtol=1e-3, atol=1e-5)
    assert max(held) == 1


def test_generation_shrinks_its_batches_too(case, monkeypatch):
    expected = isv.generate(case.model, case.questions, max_new_tokens=4)
    _limit(monkeypatch, steppers.CachedStepper, "start", lambda self, prompts, *_: len(prompts) > 3)
    assert isv.generate(case.model, case.questions, max_new_tokens=4) == expected


def test_an_interrupt_in_a_sweep_leaves_the_model_as_it_was(case, monkeypatch):
    tokens, response = isv.tokenize(case.model, "Hm?"), case.response()
    before = case.model(tokens)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("isv_lens.engine.routes.apply_edits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        response.measure((2, 0))
    assert torch.equal(case.model(tokens), before)
    assert not ModelAdapter(case.model).has_hooks()


@pytest.mark.bridge
def test_no_pass_mixes_devices_or_reads_a_value_on_the_host(each):
    """On the meta device, a tensor made on the CPU by mistake raises, and so does any copy to the host."""
    lm, meta = ModelAdapter(each.load(dtype="bfloat16")), torch.device("meta")
    route = routes.PackedRoute(lm)
    route._copy.model.to(meta)
    texts = [Text(tuple(range(5, 50)), (7, 8)), Text(tuple(range(5, 20)), (9,))]
    (batch,) = pack(texts, range(2), True, 99, meta)
    step = Pass(route, batch, route.advance(batch, None, 1))
    steering = [Intervention(isv.Head(1, 0), torch.ones(lm.shape.d_head), 2.0, "last")]
    weights = torch.ones(2, *lm.shape.size, device=meta)
    answers, points = measurements.Targets.answers(batch), [Point(1), Point(2)]
    output = step.run(logits_at=answers.at, metric=lambda output: answers.log_prob(output.logits)[0], wrt=points)
    results = [
        measurements.read(step, [steering] * 3, each.vectors.readout((isv.Head(3, 0),))),
        measurements.read(step, [()], Readout((isv.Head(2, 0),), "mean")),
        step.slopes(output, weights),
        measurements.predict(step, [steering] * 2),
        measurements.diverge(step, [steering]),
    ]
    assert [(result.device, result.dtype) for result in results] == [(meta, torch.float32)] * 5
