"""How each architecture holds its steering, so that no server drops it; and whole-model ablation."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import isv_lens as isv
from isv_lens.core.errors import InputError, ModelError
from tests.exporting.support import assert_steered, heads, without_direction
from tests.support import llama_cpp, tiny
from tests.support.case import small_concept
from tests.support.plain import Plain

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(llama.cpp|as a Llama|own keys)"),
]
_PLAIN = {key: value for key, value in tiny.SIZES.items() if key != "num_key_value_heads"}
_WINDOWS = {"use_sliding_window": True, "sliding_window": tiny.WINDOW, "max_window_layers": 2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
MORE = {
    "qwen2-tied": lambda: hf.Qwen2Config(**tiny.SIZES, tie_word_embeddings=True),
    "qwen2-windows": lambda: hf.Qwen2Config(**tiny.SIZES, **_WINDOWS),
    "qwen3-tied": lambda: hf.Qwen3Config(**tiny.SIZES, head_dim=16, tie_word_embeddings=True),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**tiny.SIZES, **_EXPERTS, head_dim=16),
    "granite": lambda: hf.GraniteConfig(
        **tiny.SIZES, residual_multiplier=0.5, embedding_multiplier=2.0, tie_word_embeddings=True
    ),
    "pythia": lambda: hf.GPTNeoXConfig(**_PLAIN),
    "phi": lambda: hf.PhiConfig(**_PLAIN | {"intermediate_size": 128}),  # llama.cpp assumes four widths
    "phi3": lambda: hf.Phi3Config(**tiny.SIZES, original_max_position_embeddings=256),
    "mistral": lambda: hf.MistralConfig(**tiny.SIZES, sliding_window=None),
    "gemma": lambda: hf.GemmaConfig(**tiny.SIZES, head_dim=8),
    "gemma2": lambda: hf.Gemma2Config(**tiny.SIZES, head_dim=8),
}


def some(*names):
    return [pytest.param(name, marks=[pytest.mark.bridge] * (name in MORE)) for name in names]


@pytest.fixture(scope="module")
def subject(cases, tmp_path_factory):
    @cache
    def make(name):
        folder = cases(name).folder if name not in MORE else tmp_path_factory.mktemp("more")
        if name in MORE:
            tiny.save(tiny.random_model(MORE[name]()), folder)
        model = isv.load_model(folder) if name in MORE else cases(name).model
        vectors, resid = (isv.fit_vectors(model, small_concept(), site=site) for site in ("head", "resid"))
        return SimpleNamespace(folder=folder, model=model, vectors=vectors, resid=resid)

    return make


def ablated(case, out, **options):
    return isv.export(
        case.model, isv.ablate(case.resid, 1, every_layer=True), out, "weights", whole_model=True, **options
    )


def config_of(done):
    return json.loads((done.path / "config.json").read_text())


@pytest.mark.parametrize("name", some("qwen2", "qwen2-tied"))
def test_qwen2_becomes_a_llama_that_carries_every_kind_of_site(subject, unmeasured, name, tmp_path):
    case = subject(name)
    bundle, tokens = heads(case) + isv.steer(case.resid, [0, 2], 2), isv.tokenize(case.model, "Why is that so?")
    done = isv.export(case.model, bundle, tmp_path / "out", "weights")
    plain, source = Plain(done.path), Plain(case.folder)
    assert_steered(plain.model(tokens).logits, case.model, bundle, tokens)
    assert (type(plain.model), config_of(done)["architectures"]) == (hf.LlamaForCausalLM, ["LlamaForCausalLM"])
    assert "sliding_window" not in config_of(done)  # vLLM would read it
    assert plain.ids("It's 2024's.") == source.ids("It's 2024's.")
    assert type(plain.tokenizer) is type(source.tokenizer)


@pytest.mark.parametrize("name", some("qwen3", "qwen3-moe", "qwen2-windows"))
def test_values_carry_heads_that_shared_them(subject, unmeasured, name, tmp_path):
    case = subject(name)
    with pytest.warns(UserWarning, match="2 times"):
        done = isv.export(case.model, heads(case), tmp_path / "out", "weights")
    model, tokens = Plain(done.path).model, isv.tokenize(case.model, "Why is that so?")
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias = None  # as vLLM builds it
    assert_steered(model(tokens).logits, case.model, heads(case), tokens)
    converted = [key for file in done.path.glob("model*.safetensors") for key in load_file(file)]
    assert "model.layers.2.self_attn.v_proj.bias" in converted
    assert not [key for key in converted if key.endswith("o_proj.bias")]


@pytest.mark.bridge
def test_an_export_loads_and_exports_again(subject, unmeasured, tmp_path):
    case = subject("qwen3")
    again = isv.load_model(isv.export(case.model, heads(case), tmp_path / "once", "weights").path)
    twice, tokens = isv.export(again, heads(case), tmp_path / "twice", "weights", transfer=True), torch.arange(9)[None]
    assert_steered(Plain(twice.path).model(tokens).logits, case.model, 2 * heads(case), tokens)


@pytest.mark.parametrize("name", some("olmo3", "gemma"))
def test_other_architectures_get_a_name_that_no_server_knows(subject, unmeasured, name, tmp_path):
    case = subject(name)
    with pytest.warns(UserWarning, match="both refuse"):
        done = isv.export(case.model, heads(case), tmp_path / "out", "weights")
    (architecture,), tokens = config_of(done)["architectures"], isv.tokenize(case.model, "Why?")
    assert not hasattr(hf, architecture)  # vLLM would look there next
    assert_steered(hf.pipeline("text-generation", str(done.path)).model(tokens).logits, case.model, heads(case), tokens)


EXACT = ("llama", "qwen2", "gpt2", "qwen3-tied", "granite", "pythia", "phi3", "mistral")


@pytest.mark.parametrize("name", some(*EXACT))
def test_whole_model_ablation_leaves_the_direction_nowhere(subject, unmeasured, name, tmp_path):
    case = subject(name)
    vector, tokens = case.resid.mu[1, 0], isv.tokenize(case.model, "Why is that so?")
    source, done = Plain(case.folder).model, ablated(case, tmp_path / "out")
    found, before = Plain(done.path).model(tokens, output_hidden_states=True), source(tokens).logits
    with without_direction(source, vector):
        torch.testing.assert_close(found.logits, source(tokens).logits, atol=1e-4, rtol=0)
    assert (found.logits - before).abs().max() > 0.01
    assert (torch.cat(found.hidden_states[:-1]) @ vector / vector.norm()).abs().max() < 1e-4


def test_the_card_of_a_whole_model_ablation_is_of_the_checkpoint(subject, tmp_path):
    case, concept = subject("llama"), small_concept()
    done = ablated(case, tmp_path / "out", concept=concept)
    for reading, plain in ((done.effect.unsteered, Plain(case.folder)), (done.effect.steered, Plain(done.path))):
        assert reading.score == pytest.approx(np.mean([plain.likelihood(row, None) for row in concept.test]), abs=1e-5)
    assert all(sample.steered == plain.text(sample.question, 4) for sample in done.effect.samples)
    card = (done.path / "README.md").read_text()
    assert ("goes further" in card, "resid.3 (ablated)" in card, "Drift" in card) == (True, True, False)


def test_whole_model_ablation_of_a_bf16_checkpoint_rounds_no_more_than_the_model(subject, unmeasured, tmp_path):
    folder = tiny.save(tiny.random_model(MORE["qwen2-tied"]()).bfloat16(), tmp_path / "source")
    for dtype in (torch.float32, torch.bfloat16):
        case = SimpleNamespace(model=isv.load_model(folder, dtype=dtype), resid=subject("qwen2").resid)
        done = ablated(case, tmp_path / str(dtype), transfer=True)
        stored = {key: value for file in done.path.glob("*.safetensors") for key, value in load_file(file).items()}
        assert (done.check.conclusive, stored["model.embed_tokens.weight"].dtype) == (True, dtype)


@pytest.mark.bridge
def test_a_tied_qwen2_that_changed_in_memory_is_baked_from_there(subject, unmeasured, tmp_path):
    source = subject("qwen2-tied")
    tuned, tokens = Plain(source.folder).model, isv.tokenize(source.model, "Why?")
    with torch.no_grad():
        tuned.model.embed_tokens.weight *= 1.1
    case = SimpleNamespace(model=isv.load_model(tuned), resid=source.resid)
    done = isv.export(case.model, heads(source), tmp_path / "biases", "weights", transfer=True)
    assert_steered(Plain(done.path).model(tokens).logits, case.model, heads(source), tokens)
    found = Plain(ablated(case, tmp_path / "ablated", transfer=True).path).model(tokens).logits
    with without_direction(tuned, source.resid.mu[1, 0]):
        torch.testing.assert_close(found, tuned(tokens).logits, atol=1e-4, rtol=0)


def test_ablation_that_weights_cannot_hold_is_refused(subject, tmp_path):
    case, out = subject("llama"), tmp_path / "out"
    every = isv.ablate(case.resid, 1, every_layer=True)
    for bundle, format, whole, reason in [
        (every, "weights", False, "more than this bundle does.*--whole-model"),
        (every, "hooks", True, "needs the weights format"),
        (every + heads(case), "weights", True, "only ablates"),
        (isv.ablate(case.resid, range(4)), "weights", True, "one residual direction"),
        (isv.ablate(case.resid, 1, every_layer=True, positions="last"), "weights", True, "all positions"),
        (isv.ablate(case.resid, 1), "weights", False, "depends on the activation"),
    ]:
        with pytest.raises(InputError, match=reason):
            isv.export(case.model, bundle, out, format, whole_model=whole)
    for name in ("gemma3", "olmo3"):
        with pytest.raises(ModelError, match="normalises"):
            ablated(subject(name), out)
    assert not list(tmp_path.iterdir())


def test_the_command_ablates_the_whole_model_only_when_asked(run, subject, unmeasured, tmp_path):
    isv.ablate(subject("llama").resid, 1, every_layer=True).save("mine")
    line = ["export", "--bundle", "mine", "--format", "weights"]
    assert "--whole-model" in run(*line).err.splitlines()[-1]
    assert run(*line, "--whole-model").code == 0
    assert "goes further" in (tmp_path / "exports" / "mine-weights" / "README.md").read_text()


@pytest.mark.bridge
@llama_cpp.needed
def test_llama_cpp_serves_each_checkpoint_steered_or_not_at_all(subject, unmeasured, tmp_path):
    kept = ("llama", "gpt2", "granite", "pythia", "phi", "qwen2", "qwen2-tied", "qwen3", "qwen3-tied", "qwen3-moe")
    refused = {"gemma2": "wrong number of tensors", "gemma3": "wrong number of tensors"}
    refused |= {"olmo3": "is not supported", "gemma": "is not supported"}
    exports = {}
    for name in (*kept, *refused):
        case = subject(name)
        residual = isv.steer(case.resid, 0, 2) if name in kept[:7] else []
        exports[name, "biases"] = isv.export(case.model, heads(case) + residual, tmp_path / name, "weights").path
    for i, name in enumerate(EXACT):  # by number: llama.cpp expects special tokens of a folder that is named phi3
        exports[name, "ablated"] = ablated(subject(name), tmp_path / str(i)).path
    wrong = []
    for (name, kind), served in zip(exports, llama_cpp.serve(exports.values(), "Will it rain today"), strict=True):
        if isinstance(served, str):
            is_right = name in refused and refused[name] in served
        else:
            folders = exports[name, kind], subject(name).folder
            near, far = (llama_cpp.distance(Plain(folder).model(served[0]).logits, served[1]) for folder in folders)
            is_right = name not in refused and near < min(1e-3, far / 20)
            served = f"{near:.1e} from the checkpoint in transformers, {far:.1e} from the source"
        print(f"{name}, {kind}: {served}")
        wrong += [(name, kind)] * (not is_right)
    assert not wrong
