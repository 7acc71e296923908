import subprocess
import sys

import httpx
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

import isv_lens as isv
from isv_lens.core.errors import InputError, MismatchError, ModelError
from isv_lens.models import planning
from isv_lens.models.adapter import ModelAdapter
from tests.support import tiny
from tests.support.case import mlp_weight


def same_vectors(model, case, expected=None):
    expected = case.vectors.mu if expected is None else expected
    torch.testing.assert_close(isv.fit_vectors(model, case.concept).mu, expected, atol=1e-5, rtol=1e-4)


def test_the_papers_aliases_mean_the_instruction_tuned_models():
    assert [planning.resolve(name) for name in ("Gemma-3-12B", "qwen-2.5-14b", "olmo-3-7b")] == [
        "google/gemma-3-12b-it",
        "Qwen/Qwen2.5-14B-Instruct",
        "allenai/Olmo-3-7B-Instruct",
    ]


@pytest.mark.parametrize(
    ("name", "error", "advice"),
    [
        ("gemma-3-12b", GatedRepoError, "gated.*gemma-3-12b-it.*hf auth login"),
        ("gema-3-12b", RepositoryNotFoundError, "mean gemma-3-12b"),
    ],
)
def test_a_refusal_by_the_hub_says_what_to_do(monkeypatch, name, error, advice):
    def refuse(*args, **kwargs):
        raise error("401", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr(planning, "hf_hub_download", refuse)
    with pytest.raises(ModelError, match=advice):
        isv.load_model(name)


def test_multimodal_gemma_loads_without_its_vision_tower_or_a_subprocess(cases, monkeypatch):
    folder = cases("gemma3-multimodal").folder
    monkeypatch.setattr(subprocess, "Popen", None)
    model = isv.load_model(folder, device="cpu")  # choosing a device may ask nvidia-smi
    assert not [name for name, _ in model.named_parameters() if "vision" in name]
    assert "torchvision" not in sys.modules


def test_a_hugging_face_model_in_memory_works_and_is_left_unchanged(each):
    model = hf.AutoModelForCausalLM.from_pretrained(each.folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(each.folder)
    before = repr(model), model.config._attn_implementation, repr(tokenizer), tokenizer.encode("a")
    same_vectors(model, each)
    assert (
        ModelAdapter(isv.load_model(model, tokenizer=tokenizer)).info.fingerprint
        == each.vectors.provenance.model.fingerprint
    )
    assert (repr(model), model.config._attn_implementation, repr(tokenizer), tokenizer.encode("a")) == before
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["llama", "qwen2", "olmo3", "gpt2"])
def test_a_bridge_that_the_user_booted_is_the_same_model(cases, name):
    from transformer_lens import TransformerBridge

    case = cases(name)
    model = TransformerBridge.boot_transformers(str(case.folder), device="cpu")
    same_vectors(model, case)
    assert ModelAdapter(model).info.fingerprint == case.vectors.provenance.model.fingerprint


@pytest.mark.filterwarnings("ignore::isv_lens.core.errors.SlowRouteWarning")
def test_weight_processing_changes_no_vector_or_score(each):
    model = each.load()
    if hasattr(model, "enable_compatibility_mode"):
        model.enable_compatibility_mode(disable_warnings=True)
    else:
        post_norm = each.name == "olmo3"
        model.process_weights_(fold_ln=not post_norm, center_writing_weights=each.name == "gpt2")
    same_vectors(model, each)
    found = each.response(model, transfer=True).measure((1, 1)).spoof
    assert found == pytest.approx(each.response().measure((1, 1)).spoof, rel=1e-3)


@pytest.mark.hooked
def test_the_unsound_bridge_is_refused(cases):
    from transformer_lens.model_bridge import TransformerBridge

    with pytest.raises(ModelError, match="upgrade to TransformerLens"):
        isv.tokenize(TransformerBridge.boot_transformers(str(cases("llama").folder), device="cpu"), "Hm?")


@pytest.mark.parametrize("name", ["llama", "gemma3-multimodal"])
def test_a_lora_adapter_gives_the_results_of_its_merged_model(cases, name, tmp_path):
    case = cases(name)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "up_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(case.folder), config)
    tuned.save_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([[5, 6, 7]])
    before = tuned(tokens).logits
    in_memory = isv.fit_vectors(tuned, case.concept).mu
    assert torch.equal(tuned(tokens).logits, before)

    merged = isv.load_model(tiny.save(tuned.merge_and_unload(), tmp_path / "merged"))
    adapted = case.load(adapter=tmp_path / "adapter")
    same_vectors(merged, case, in_memory)
    same_vectors(adapted, case, in_memory)
    assert not torch.allclose(in_memory, case.vectors.mu, atol=1e-2)
    with pytest.raises(MismatchError, match="transfer"):
        case.response(adapted)
    with pytest.raises(ModelError, match="does not fit"):
        cases("qwen3" if name == "llama" else "llama").load(adapter=tmp_path / "adapter")


@pytest.mark.bridge
@pytest.mark.parametrize("quantize", ["8bit", "4bit"])
def test_a_quantised_model_runs_on_the_tuned_route(case, quantize):
    model = case.load(quantize=quantize)
    vectors = isv.fit_vectors(model, case.concept)
    assert vectors.provenance.model.quantize == quantize
    assert 0.8 < torch.cosine_similarity(vectors.mu.flatten(), case.vectors.mu.flatten(), dim=0) < 0.99999
    for method in ("fast", "gradient"):
        scores = isv.RepresentationResponse(model, vectors, case.questions, 0.5).spoof_scores((1, 1), method)
        assert scores[1, 1].ci_low < scores[1, 1].ci_high


@pytest.mark.bridge
def test_a_checkpoint_stored_in_8_bits_keeps_its_scales_and_reads_alike_in_any_batch(cases, tmp_path):
    case, config = cases("gemma3-multimodal"), hf.BitsAndBytesConfig(load_in_8bit=True)
    stored = hf.AutoModelForCausalLM.from_pretrained(case.folder, quantization_config=config, device_map="cpu")
    model = isv.load_model(tiny.save(stored, tmp_path))
    mu = isv.fit_vectors(model, case.concept, batch_tokens=30).mu
    assert (mu - case.vectors.mu).norm() < 0.05 * mu.norm()
    same_vectors(model, case, mu)
    with pytest.raises(ModelError, match="depend on the batch"):
        isv.load_model(stored)


@pytest.mark.bridge
def test_a_model_with_accelerates_device_hooks_takes_the_tuned_route(case):
    from accelerate import dispatch_model

    model = hf.AutoModelForCausalLM.from_pretrained(case.folder)
    places = [
        "model.embed_tokens",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
        *(f"model.layers.{i}" for i in range(4)),
    ]
    dispatch_model(model, dict.fromkeys(places, "cpu"), force_hooks=True)
    assert case.response(model).measure((2, 1)).spoof == pytest.approx(case.response().measure((2, 1)).spoof, rel=1e-4)


def test_the_fingerprint_follows_the_weights_and_the_template(case):
    model = case.load()
    weight = mlp_weight(model)
    seen = [ModelAdapter(model).info.fingerprint]
    weight.data[:, :8] *= -1
    seen.append(ModelAdapter(model).info.fingerprint)
    model.tokenizer.chat_template += " "
    seen.append(ModelAdapter(model).info.fingerprint)
    assert seen[0] == case.vectors.provenance.model.fingerprint
    assert len(set(seen)) == 3


def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    real = {
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    layers = {
        "num_hidden_layers": 48,
        "layer_types": ["full_attention"] * 48,
        "head_dim": 256,
        "vocab_size": 262208,
    }
    tiny.gemma_multimodal(**real, **layers).save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "free_memory", lambda device: 24e9)
    with pytest.raises(ModelError, match=r"23\.5 GB in bfloat16.*does not fit.*--quantize 8bit"):
        isv.load_model(tmp_path)
    assert planning.plan_model(tmp_path, quantize="8bit").weight_bytes == pytest.approx(12.8e9, rel=0.01)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (hf.BertConfig, "an encoder"),
        (hf.T5Config, "encoder-decoder"),
        (hf.MambaConfig, "without attention heads"),
    ],
)
def test_what_is_no_decoder_with_heads_is_refused_with_the_reason(tmp_path, config, reason):
    config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=reason):
        isv.load_model(tmp_path)


def test_an_incomplete_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        isv.load_model(tmp_path)
    tiny.random_model(hf.Qwen2Config(**tiny.SIZES)).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        isv.load_model(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"model.layers.0.self_attn.o_proj.bias": torch.ones(32)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="no place for"):
        isv.load_model(tmp_path)
    save_file(
        {name: w.clone() for name, w in weights.items() if "1.mlp.up" not in name},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(ModelError, match="lacks 1 of its weights"):
        isv.load_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="Cannot load"):
        isv.load_model(tmp_path)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"device": "gpu"}, {"quantize": "2bit"}, {"revision": "main"}])
def test_bad_options_are_named(case, options):
    with pytest.raises(InputError, match=next(iter(options))):
        case.load(**options)


def test_a_quantised_checkpoint_that_does_not_fit_is_not_told_to_quantise(tmp_path, monkeypatch):
    hf.LlamaConfig(quantization_config={"quant_method": "gptq", "bits": 8}).save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "free_memory", lambda device: 1e9)
    with pytest.raises(ModelError, match="does not fit") as refusal:
        planning.plan_model(tmp_path, device="cpu")
    assert "--quantize" not in str(refusal.value)


def test_a_model_loaded_under_autocast_is_the_same_model(case):
    with torch.autocast("cpu", torch.bfloat16):
        model = case.load()
    assert ModelAdapter(model).cache_key == ModelAdapter(case.model).cache_key
    same_vectors(model, case)
