"""Each format, loaded as its recipient loads it: into a separately loaded Hugging Face model, or llama.cpp."""

import ast
import sys

import gguf
import peft
import pytest
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.core.errors import InputError, ModelError
from tests.engine.test_runner import OTHERS
from tests.exporting.support import HEADS, assert_steered, heads, ours, script
from tests.support import llama_cpp, tiny
from tests.support.case import mlp_weight, padded
from tests.support.plain import Plain

pytestmark = pytest.mark.filterwarnings("ignore:.*(llama.cpp|as a Llama|own keys)")


class Halve(isv.Operator):
    name = "halve-for-export"

    def apply(self, z, vector, strength):
        return z / 2


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_hooks_carry_all_three_kinds_of_site(each, wide, tmp_path):
    bundle = heads(each) + isv.steer(wide(each.name, "mlp"), 1, 2) + isv.steer(wide(each.name, "resid"), [0, 3], -1)
    steering, plain = script(isv.export(each.model, bundle, tmp_path / "out")), each.plain
    tokens = steering.prompt(plain.tokenizer, each.questions[0])
    assert tokens[0].tolist() == plain.ids(each.questions[0])
    with steering.apply(plain.model):
        assert_steered(plain.model(tokens).logits, each.model, bundle, tokens)
    torch.testing.assert_close(plain.model(tokens).logits, ours(each.model, [], tokens), atol=1e-4, rtol=0)


def test_hooks_ablate_and_clamp_in_the_bundles_order(each, wide, tmp_path):
    mlp, resid = wide(each.name, "mlp"), wide(each.name, "resid")
    bundle = heads(each) + isv.ablate(each.vectors, HEADS[1:]) + isv.clamp(each.vectors, (1, 1), 0.5)
    bundle += isv.steer(mlp, 1, 3) + isv.clamp(mlp, 1, -1.0) + isv.steer(mlp, 1, 2)
    bundle += isv.ablate(resid, 2, every_layer=True) + isv.clamp(resid, 3, 2.0)
    done, tokens = isv.export(each.model, bundle, tmp_path / "out"), isv.tokenize(each.model, "Why?")
    with script(done).apply(each.plain.model):
        assert_steered(each.plain.model(tokens).logits, each.model, bundle, tokens)
    with pytest.raises(ValueError, match="cannot be scaled"):
        script(done).apply(each.plain.model, scale=2)
    assert all(fact in (done.path / "README.md").read_text() for fact in ("2.0 (ablated)", "1.1 (clamped to 0.5)"))


def test_hooks_clamp_only_at_their_positions_while_generating(llama, wide, tmp_path):
    resid, plain, questions = wide("llama", "resid"), llama.plain, [llama.questions[0], "Hm?"]
    bundle = isv.clamp(resid, 1, 9.0, positions="generated") + isv.ablate(resid, 0, positions="last")
    steering = script(isv.export(llama.model, bundle, tmp_path / "out"))
    tokens, mask = padded([plain.ids(question) for question in questions], "left")
    with steering.apply(plain.model, prompt_mask=mask):
        found = plain.model.generate(
            tokens, attention_mask=mask, max_new_tokens=6, do_sample=False, repetition_penalty=1.0
        )
    found = [plain.tokenizer.decode(row[tokens.shape[1] :], skip_special_tokens=True).strip() for row in found]
    steered, free = (isv.generate(llama.model, questions, own, max_new_tokens=6) for own in (bundle, None))
    assert found == steered != free


@pytest.mark.parametrize("positions", ["prompt", "last", "generated"])
def test_hooks_follow_positions_through_padded_generation(case, positions, tmp_path):
    steering, plain = script(isv.export(case.model, heads(case, positions=positions), tmp_path / "out")), case.plain
    prompts, offsets = [case.questions[0], "Hm?"], case.offsets(HEADS, 6) | case.offsets([(3, 2)], -4)
    tokens, mask = padded([plain.ids(prompt) for prompt in prompts], "left")
    expected = [plain.greedy(prompt, 6, offsets, positions) for prompt in prompts]
    assert expected != [plain.greedy(prompt, 6) for prompt in prompts]
    greedy = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, "repetition_penalty": 1.0}
    with steering.apply(plain.model, prompt_mask=mask):
        for options in ({}, {"use_cache": False}, {"prefill_chunk_size": 5}):
            found = plain.model.generate(tokens, **greedy, **options)[:, tokens.shape[1] :].tolist()
            assert [row[: len(own)] for row, own in zip(found, expected, strict=True)] == expected
        with pytest.raises(ValueError, match="no cache"):
            plain.model(tokens[:, :1], position_ids=torch.tensor([[30]]))
    with pytest.raises(ValueError, match="prompt_mask"):
        steering.apply(plain.model)


def test_the_script_stands_alone_scales_and_refuses_misuse(case, cases, tmp_path):
    done = isv.export(case.model, heads(case), tmp_path / "out")
    nodes = list(ast.walk(ast.parse((done.path / "steering.py").read_text())))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "safetensors"}

    steering, model, tokens = script(done), case.plain.model, isv.tokenize(case.model, "Why?")
    with pytest.raises(ValueError, match="are for a model with"):
        steering.apply(cases("llama").plain.model)
    with steering.apply(model, scale=-0.5):
        with pytest.raises(ValueError, match="already"):
            steering.apply(model)
        assert_steered(model(tokens).logits, case.model, -0.5 * heads(case), tokens)


def test_weights_reload_steered(each, tmp_path):
    before, tokens = files(each.folder), isv.tokenize(each.model, each.questions[0])
    unsteered = ours(each.model, [], tokens)
    done = isv.export(each.model, heads(each), tmp_path / "out", "weights")
    plain = Plain(done.path)
    assert_steered(plain.model(tokens).logits, each.model, heads(each), tokens)
    assert plain.ids("Why?") == each.plain.ids("Why?")
    assert plain.model.generation_config.eos_token_id == [tiny.EOS, tiny.END]
    # The vision tower too, which `load_model` leaves out.
    source, reloaded = each.plain.model.state_dict(), plain.model.state_dict()
    edited = ("k_proj.weight", "v_proj.weight") if each.name == "qwen3" else "c_proj.bias"
    assert all(torch.equal(source[key], reloaded[key]) for key in source if not key.endswith(edited))
    assert files(each.folder) == before
    assert torch.equal(ours(each.model, [], tokens), unsteered)
    assert ("vLLM" in (done.path / "README.md").read_text()) == (each.name == "olmo3")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_weights_carry_the_residual_where_the_mlp_can_have_a_bias(cases, wide, name, tmp_path):
    case = cases(name)
    bundle = heads(case) + isv.steer(wide(name, "mlp"), 1, 2) + isv.steer(wide(name, "resid"), [0, 1], -1)
    plain, tokens = (
        Plain(isv.export(case.model, bundle, tmp_path / "out", "weights").path),
        isv.tokenize(case.model, "Hm"),
    )
    assert_steered(plain.model(tokens).logits, case.model, bundle, tokens)


@pytest.mark.parametrize(("name", "reason"), [("gemma3", "normalises"), ("olmo3", "normalises"), ("qwen3", "declare")])
def test_weights_refuse_the_residual_elsewhere(cases, wide, name, reason, tmp_path):
    with pytest.raises(ModelError, match=reason):
        isv.export(cases(name).model, isv.steer(wide(name, "resid"), 1), tmp_path / "out", "weights")


def test_a_sharded_bf16_checkpoint_keeps_its_dtype_and_leaves_training_files(tmp_path):
    source = tiny.save(tiny.random_model(hf.LlamaConfig(**tiny.SIZES)).bfloat16(), tmp_path / "source")
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    source = tmp_path / "sharded"
    tiny.make_tokenizer().save_pretrained(source)
    (source / "optimizer.pt").write_text("private")
    full, half = isv.load_model(source, dtype="float32"), isv.load_model(source, dtype="bfloat16")
    bundle = isv.steer(isv.fit_vectors(full, isv.load_concept(tiny.rows()[:24])), HEADS, 8)
    done, tokens = isv.export(half, bundle, tmp_path / "out", "weights"), isv.tokenize(full, "Why?")
    assert done.check.conclusive
    assert not (done.path / "optimizer.pt").exists()
    assert hf.AutoModelForCausalLM.from_pretrained(done.path).dtype == torch.bfloat16
    assert_steered(Plain(done.path).model(tokens).logits, full, bundle, tokens)


def test_weights_that_changed_in_memory_are_not_taken_from_disk(cases, tmp_path):
    case = cases("gpt2")
    tuned = hf.AutoModelForCausalLM.from_pretrained(case.folder)
    with torch.no_grad():
        tuned.transformer.h[1].mlp.c_fc.weight *= 1.02
    model, tokens = isv.load_model(tuned), isv.tokenize(case.model, "Why?")
    before = mlp_weight(model).clone()
    if not hasattr(model, "original_model"):
        with pytest.raises(ModelError, match="no checkpoint is known"):
            isv.export(model, heads(case), tmp_path / "out", "weights", transfer=True)
        return
    done = isv.export(model, heads(case), tmp_path / "out", "weights", transfer=True)
    assert_steered(Plain(done.path).model(tokens).logits, model, heads(case), tokens)
    assert "fitted on another model" in (done.path / "README.md").read_text()
    assert len(list(done.path.glob("*.safetensors"))) == 1
    assert torch.equal(mlp_weight(model), before)


@pytest.mark.bridge
def test_an_adapter_is_merged_into_the_checkpoint(cases, tmp_path):
    case, lora = cases("gemma3-multimodal"), peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(case.folder), lora).save_pretrained(tmp_path / "lora")
    model, tokens = case.load(adapter=tmp_path / "lora"), isv.tokenize(case.model, "Why?")
    with pytest.warns(UserWarning, match="no vision tower"):
        done = isv.export(model, heads(case), tmp_path / "out", "weights", transfer=True)
    assert_steered(Plain(done.path).model(tokens).logits, model, heads(case), tokens)


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore::isv_lens.core.errors.SlowRouteWarning")
def test_hooks_from_compatibility_mode_and_from_a_bridge_with_hooks_of_its_own(cases, tmp_path):
    processed = cases("gpt2").load()
    processed.enable_compatibility_mode(disable_warnings=True)
    opt = isv.load_model(tiny.random_model(OTHERS["opt"]()), tokenizer=tiny.make_tokenizer())
    for i, model in enumerate((processed, opt)):
        bundle = isv.steer(isv.fit_vectors(model, cases("gpt2").concept), (1, 0), 5)
        check = isv.export(model, bundle, tmp_path / str(i)).check
        assert check.error < 1e-5 < 1e-2 < check.effect


def test_a_control_vector_holds_each_layers_sum(case, wide, tmp_path):
    resid, mlp = wide(case.name, "resid"), wide(case.name, "mlp")
    done = isv.export(case.model, isv.steer(resid, [1, 3], 2) + isv.steer(mlp, 1, -1), tmp_path / "out", "gguf")
    found = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(done.path / "control-vector.gguf").tensors}
    expected = {"direction.1": 2 * resid.mu[1, 0] - mlp.mu[1, 0], "direction.3": 2 * resid.mu[3, 0]}
    torch.testing.assert_close(found, expected)


def test_what_a_format_cannot_carry_is_refused_with_the_reason(case, wide, tmp_path):
    resid = wide(case.name, "resid")
    for bundle, format, reason in [
        (heads(case), "gguf", "before its layer's MLP"),
        (isv.steer(resid, 0), "gguf", "layer 0"),
        (isv.steer(resid, 1, positions="last"), "gguf", "every token"),
        (heads(case, positions="generated"), "weights", "every token"),
        (isv.intervene(resid, 1, Halve()), "hooks", "'halve-for-export'"),
        (isv.steer(resid, 1) + isv.clamp(resid, 1, 2.0), "gguf", "'clamp'"),
        (heads(case) + isv.record_inner_products(case.vectors, HEADS), "hooks", "Only steering"),
        (heads(case) + -heads(case), "hooks", "adds nothing"),
        (list(heads(case)), "hooks", "takes a bundle"),
        (heads(case), "onnx", "format must be"),
    ]:
        with pytest.raises(InputError, match=reason):
            isv.export(case.model, bundle, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@llama_cpp.needed
def test_llama_cpp_adds_the_control_vector_at_our_layer(llama, wide, tmp_path):
    (file,) = llama_cpp.convert([llama.folder], tmp_path)
    for layer in (1, 2, 3):
        bundle = isv.steer(wide("llama", "resid"), layer, 3)
        vector = isv.export(llama.model, bundle, tmp_path / str(layer), "gguf").path / "control-vector.gguf"
        tokens, found = llama_cpp.next_token(file, llama.questions[0], "--control-vector", vector)
        for at in range(4):
            hook = (f"blocks.{at}.hook_resid_post", lambda resid, hook, own=bundle.offsets[layer, 0]: resid + own)
            distance = llama_cpp.distance(ours(llama.model, [hook], tokens), found)
            assert distance < 5e-4 if at == layer else distance > 0.01
