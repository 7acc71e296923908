"""The engine runs a model as its user would: whatever the batch, the precision, the length or the free memory."""

import warnings
from functools import partial
from itertools import cycle, islice

import pytest
import torch
import transformers as hf

import isv_lens as isv
from tests.support import tiny
from tests.support.case import small_concept
from tests.support.plain import Plain

SWITCH = 40
ROPES = {
    "longrope": lambda: hf.Phi3Config(
        **tiny.SIZES,
        original_max_position_embeddings=SWITCH,
        rope_parameters={"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0, 5.0, 6.0, 7.0]},
    ),
    "dynamic": lambda: hf.LlamaConfig(
        **tiny.SIZES | {"max_position_embeddings": SWITCH}, rope_parameters={"rope_type": "dynamic", "factor": 8.0}
    ),
}


@pytest.fixture(scope="module", params=ROPES)
def switching(request, tmp_path_factory):
    """A model whose rotary frequencies change at SWITCH tokens, and a plain one that forgets each text."""
    sharp = tiny.random_model(ROPES[request.param]())
    for layer in sharp.model.layers:  # so that positions decide which token comes next
        layer.input_layernorm.weight.data *= 2
    folder = tiny.save(sharp, tmp_path_factory.mktemp("rope"))
    model, plain = isv.load_model(folder), Plain(folder)
    model.cfg.n_ctx = 256

    def forget(module, args):
        module.model.rotary_emb(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long))

    plain.model.register_forward_pre_hook(forget)
    return model, plain


@pytest.fixture(params=["tuned", "plain"])
def on_route(request, switching):
    model, plain = switching
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if request.param == "plain" else "error", "Taking the plain")
        with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)] * (request.param == "plain")):
            yield model, plain


def question(n):
    return "Why" + "".join(islice(cycle([" is", " the", " a", " to", " it", " and", " my"]), n))


@pytest.mark.bridge
def test_vectors_do_not_depend_on_which_lengths_share_a_batch(on_route):
    model, plain = on_route
    rows = [{"question": question(n), "positive": "Yes", "negative": "No, not at all"} for n in range(1, 48, 3)]
    concept = isv.load_concept(train=rows[::2], validation=rows[1::2], test=tiny.rows()[:2])
    lengths = [len(plain.ids(row.prompt, row.positive[0])) for row in concept.train]
    assert min(lengths) < SWITCH < max(lengths)
    expected = plain.vectors(concept.train, concept.validation)[0]
    torch.testing.assert_close(isv.fit_vectors(model, concept).mu.double(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.bridge
def test_generated_text_does_not_depend_on_them_also_where_it_crosses_the_switch(on_route):
    model, plain = on_route
    start = len(plain.ids(question(0)))
    questions = [question(length - start) for length in (SWITCH + 9, SWITCH, SWITCH - 3, SWITCH - 3, SWITCH - 15)]
    assert isv.generate(model, questions, max_new_tokens=8) == [plain.text(q, 8) for q in questions]


@pytest.mark.bridge
def test_predictions_and_patches_do_not_depend_on_them(on_route):
    from isv_lens.engine import BatchRunner, Patcher
    from isv_lens.engine.contrasts import Contrast, Patch, Span
    from isv_lens.models.adapter import ModelAdapter
    from isv_lens.models.chat import Text

    model, plain = on_route
    lm, prompts = ModelAdapter(model), [tuple(range(5, 5 + n)) for n in (SWITCH + 9, SWITCH - 1, 12, SWITCH + 3)]

    def log_prob(prompt, length):
        return float(plain.run([*prompt, 7][:length])[1][len(prompt) - 1].log_softmax(-1)[7])

    predicted = BatchRunner(lm, [Text(prompt, (7,)) for prompt in prompts]).predict().log_prob[0]
    assert predicted == pytest.approx([log_prob(prompt, None) for prompt in prompts], abs=1e-4)

    # Only the clean prompts are on both sides.
    contrasts = [Contrast(prompt, (5, 99, 98), (((7,), 1.0),), spans=(Span(-1),)) for prompt in prompts]
    together, patches = Patcher(lm, contrasts, "head"), [Patch(isv.Head(2, 1), 0)]
    assert together.metrics()[0] == pytest.approx([log_prob(prompt, -1) for prompt in prompts], abs=1e-4)
    alone = [Patcher(lm, [contrast], "head").patch(patches).item() for contrast in contrasts]
    assert together.patch(patches)[0] == pytest.approx(alone, abs=1e-4)


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A checkpoint whose heads have outputs so large that a steering of a fixed size is lost in rounding."""
    model = tiny.random_model(hf.LlamaConfig(**tiny.SIZES))
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 16
        layer.self_attn.o_proj.weight.data /= 16
    return tiny.save(model, tmp_path_factory.mktemp("loud"))


BREAKS = {
    "dropped": lambda hook, z: (hook(z), z)[1],
    "other heads": lambda hook, z: z + (hook(z) - z).roll(1, 2),
    "other tokens": lambda hook, z: torch.cat([hook(z)[:, :8], z[:, 8:]], 1),
}


@pytest.mark.bridge
@pytest.mark.parametrize("fault", BREAKS)
def test_in_bf16_a_route_that_mishandles_the_steering_is_rejected(loud, monkeypatch, fault):
    from isv_lens.engine.routes import PackedRoute

    logits = PackedRoute.logits

    def broken(self, batch, start, copies, hooks, at):
        return logits(self, batch, start, copies, {p: partial(BREAKS[fault], hook) for p, hook in hooks.items()}, at)

    monkeypatch.setattr(PackedRoute, "logits", broken)
    with pytest.warns(UserWarning, match="disagrees"):
        isv.fit_vectors(isv.load_model(loud, dtype="bfloat16"), small_concept())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cache_that_drops_the_steering_is_rejected(cases, monkeypatch, dtype):
    from isv_lens.engine.steppers import CachedStepper

    start, step = CachedStepper.start, CachedStepper.step
    monkeypatch.setattr(CachedStepper, "start", lambda self, prompts, offsets, rows: start(self, prompts, {}, rows))
    monkeypatch.setattr(CachedStepper, "step", lambda self, tokens, offsets: step(self, tokens, {}))
    with pytest.warns(UserWarning, match="disagrees"):
        isv.generate(cases("llama").load(dtype=dtype), "Hm?", max_new_tokens=1)


def long_model(folder, window=None):
    sizes = tiny.SIZES | {"max_position_embeddings": 2048, "num_hidden_layers": 2}
    return tiny.save(tiny.random_model(hf.MistralConfig(**sizes, sliding_window=window)), folder)


def long_concept(n):
    rows = [{"question": question(n + i), "positive": "Yes", "negative": "No"} for i in range(8)]
    return isv.load_concept(train=rows[:4], validation=rows[4:], test=tiny.rows()[:2])


@pytest.mark.bridge
def test_no_attention_grows_with_the_square_of_a_long_texts_length(tmp_path, monkeypatch):
    model, n, sizes = isv.load_model(long_model(tmp_path)), 1030, []
    functional = torch.nn.functional
    softmax, fused = functional.softmax, functional.scaled_dot_product_attention

    def watch_fused(query, key, value, attn_mask=None, **options):
        sizes.append(0 if attn_mask is None else attn_mask.numel())
        return fused(query, key, value, attn_mask, **options)

    monkeypatch.setattr(functional, "softmax", lambda x, *a, **k: sizes.append(x.numel()) or softmax(x, *a, **k))
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watch_fused)
    text = isv.generate(model, question(n), max_new_tokens=2)
    vectors = isv.fit_vectors(model, long_concept(n))
    response = isv.RepresentationResponse(model, vectors, [question(n + i) for i in range(8)], 0.0, alphas=[-1, 1])
    response.spoof_scores((0, 0), "gradient")
    assert 0 < max(sizes) < n * n / 2
    assert text == [Plain(tmp_path).text(question(n), 2)]


@pytest.mark.bridge
@pytest.mark.parametrize("window", [None, 200])
def test_a_long_text_that_runs_alone_reads_as_on_plain_hugging_face(tmp_path, window):
    concept, model = long_concept(520), isv.load_model(long_model(tmp_path, window))
    expected = Plain(tmp_path).vectors(concept.train, concept.validation)[0]
    torch.testing.assert_close(
        isv.fit_vectors(model, concept, batch_tokens=1).mu.double(), expected, atol=1e-5, rtol=1e-4
    )


@pytest.mark.bridge
@pytest.mark.parametrize("fault", ["window", "positions"])
def test_a_fault_that_shows_only_on_long_texts_is_still_caught(tmp_path, monkeypatch, fault):
    from transformers.models.mistral import modeling_mistral as mistral

    model, forward = isv.load_model(long_model(tmp_path, window=200)), mistral.MistralModel.forward

    def broken(self, **inputs):
        if self.config._attn_implementation.startswith("isv_lens"):
            if fault == "positions":
                inputs["position_ids"] = inputs["position_ids"].clamp(max=200)
            else:
                self.config.sliding_window = None
        try:
            return forward(self, **inputs)
        finally:
            self.config.sliding_window = 200

    monkeypatch.setattr(mistral.MistralModel, "forward", broken)
    isv.generate(model, question(150), max_new_tokens=1)
    isv.fit_vectors(model, long_concept(150))
    with pytest.warns(UserWarning, match="disagrees"):
        isv.generate(model, question(300), max_new_tokens=1)
    with pytest.warns(UserWarning, match="disagrees"):
        isv.fit_vectors(model, long_concept(300))


def fill_mps():
    raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 1.00 MiB)")


def pass_mps_buffer_limit():
    raise RuntimeError("Invalid buffer size: 20.00 GiB")


# No machine can grant the first two, so they fail at once, with the real error.
EXHAUST = [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60), fill_mps, pass_mps_buffer_limit]


@pytest.mark.bridge
def test_out_of_memory_backs_off_then_gives_one_line_and_is_not_remembered(cases, monkeypatch):
    case, embedding = cases("llama"), torch.nn.functional.embedding
    model, mu, texts = case.load(), case.vectors.mu, isv.generate(case.model, case.questions, max_new_tokens=2)

    faults = cycle(EXHAUST)

    def limited(tokens, *args):
        if tokens.numel() > limit:
            exhausted.append(limit)
            next(faults)()
        return embedding(tokens, *args)

    monkeypatch.setattr(torch.nn.functional, "embedding", limited)
    for work, expected in [
        (lambda: isv.fit_vectors(model, case.concept).mu, pytest.approx(mu, abs=1e-5)),
        (lambda: isv.generate(model, case.questions, max_new_tokens=2), texts),
    ]:
        exhausted = []
        for limit in (0, 200, 0):  # in the route check, in a batch, and on a single text
            if limit:
                assert work() == expected
                assert limit in exhausted
                continue
            with pytest.raises(isv.IsvLensError, match="out of memory on a single text"):
                work()


def test_autocast_changes_no_pass(case):
    def work(model):
        response = case.response(model)
        return response.measure((1, 1)).spoof, isv.generate(model, case.questions[:2], max_new_tokens=4)

    expected, model = work(case.model), case.load()
    with torch.autocast("cpu", torch.bfloat16):
        assert work(model) == expected


def test_autocast_changes_no_vector(case):
    expected, model = case.vectors, case.load()
    with torch.autocast("cpu", torch.bfloat16):
        vectors = isv.fit_vectors(model, case.concept)
    assert torch.equal(vectors.mu, expected.mu)
    assert torch.equal(vectors.auc, expected.auc)


@pytest.mark.hooked
def test_a_hooked_transformers_dynamic_rope_does_not_depend_on_the_batch():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    from isv_lens.engine import BatchRunner
    from isv_lens.models.adapter import ModelAdapter
    from isv_lens.models.chat import Text

    sizes = {"n_layers": 2, "d_model": 32, "d_head": 8, "n_ctx": 64, "d_vocab": 99, "attn_only": True, "seed": 1}
    rope = {"positional_embedding_type": "rotary", "use_dynamic_ntk_rope": True, "train_seq_length": 16}
    lm = ModelAdapter(HookedTransformer(HookedTransformerConfig(**sizes, **rope, initializer_range=0.3)))
    texts = [Text(tuple(range(n)), (7,)) for n in (10, 50, 20)]
    alone = [BatchRunner(lm, [text]).predict().log_prob.item() for text in texts]
    assert BatchRunner(lm, texts).predict().log_prob[0] == pytest.approx(alone, abs=1e-4)
