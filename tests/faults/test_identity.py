"""A model is known by all that changes its output, is run with its hooks or not at all, and keeps its path private."""

import json
import shutil
import warnings

import pytest
import torch
import transformers as hf

import isv_lens as isv
from tests.support import tiny
from tests.support.case import MIN_AUC, small_concept


@pytest.fixture
def case(cases):
    return cases("llama")


def plain(case):
    return hf.AutoModelForCausalLM.from_pretrained(case.folder), hf.AutoTokenizer.from_pretrained(case.folder)


def steering(vectors):
    return isv.iti(vectors, k=2, alpha=2)


def swap_layers(model, tokenizer):
    first, second = (model.model.layers[i].mlp.up_proj for i in (1, 2))
    first.weight, second.weight = second.weight, first.weight


def swap_heads(model, tokenizer):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.data[:, [*range(8, 16), *range(8), *range(16, 32)]]


def add_yarn(model, tokenizer):
    model.config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def lower_case(model, tokenizer):
    from tokenizers.normalizers import Lowercase

    tokenizer.backend_tokenizer.normalizer = Lowercase()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (swap_layers, "the weights"),
        (swap_heads, "the weights"),
        pytest.param(add_yarn, "the config's rope_parameters", marks=pytest.mark.bridge),
        (lambda model, tokenizer: setattr(model.config, "rms_norm_eps", 0.01), "the config's rms_norm_eps"),
        (lower_case, "the tokenizer"),
        (lambda model, tokenizer: setattr(tokenizer, "bos_token", "<turn>"), "the chat template"),
        (lambda model, tokenizer: setattr(model.generation_config, "eos_token_id", tiny.EOS), "the end tokens"),
    ],
)
def test_an_edited_checkpoint_is_refused_by_what_changed(case, tmp_path, edit, named):
    model, tokenizer = plain(case)
    edit(model, tokenizer)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(isv.IsvLensError, match=f"differs in {named}\\."):
        isv.generate(isv.load_model(tmp_path), ["Well?"], steering(case.vectors), max_new_tokens=1)


@pytest.mark.parametrize("place", ["model.layers.1.self_attn", "model.layers.1.input_layernorm", "model.layers.1", ""])
def test_a_hook_on_a_hugging_face_model_is_never_dropped(case, place):
    model, _ = plain(case)
    with model.get_submodule(place).register_forward_hook(lambda module, inputs, output: None):
        for use in (isv.load_model, lambda model: isv.fit_vectors(model, case.concept)):
            with pytest.raises(isv.IsvLensError, match=f"hook .* on {place or 'the model'}, "):
                use(model)


def test_a_replaced_forward_on_a_hugging_face_model_is_never_dropped(case):
    model, _ = plain(case)
    attention = model.model.layers[1].self_attn
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: (0 * forward(*args, **kwargs)[0], None)
    with pytest.raises(isv.IsvLensError, match="replaced forward"):
        isv.load_model(model)
    attention.forward = forward
    torch.testing.assert_close(isv.fit_vectors(model, case.concept).mu, case.vectors.mu)


@pytest.mark.bridge
def test_a_fresh_granite_exports_on_the_tuned_route(tmp_path):
    config = hf.GraniteConfig(**tiny.SIZES, residual_multiplier=0.5, attention_multiplier=0.3)
    model, concept = isv.load_model(tiny.save(tiny.random_model(config), tmp_path / "granite")), small_concept()
    model("A first pass, on which TransformerLens adds hooks of its own.")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Taking the plain")
        vectors = isv.fit_vectors(model, concept)
        isv.RepresentationResponse(model, vectors, [row.prompt for row in concept.test], MIN_AUC).measure((1, 1))
        assert isv.export(model, steering(vectors), tmp_path / "out").check.conclusive


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["hooks", "weights", pytest.param("from memory", marks=pytest.mark.bridge), "gguf"])
def test_nothing_shared_holds_the_models_path(case, tmp_path, format):
    folder, shared = shutil.copytree(case.folder, tmp_path / "secret-project" / "m"), tmp_path / "shared"
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {key: str(folder)}))
    model = isv.load_model(folder)
    if format == "from memory":
        shutil.rmtree(folder)
    vectors = isv.fit_vectors(model, case.concept, site="resid" if format == "gguf" else "head")
    bundle = isv.steer(vectors, [2], alpha=1) if format == "gguf" else steering(vectors)
    isv.export(model, bundle, shared, format.replace("from memory", "weights"))
    vectors.save(shared / "vectors")
    bundle.save(shared / "bundle")
    assert [file.name for file in shared.iterdir() if b"secret-project" in file.read_bytes()] == []
    assert "`m`" in (shared / "README.md").read_text()
    assert "secret-project" not in repr(vectors)


@pytest.mark.bridge
def test_an_export_of_weights_holds_the_model_as_it_is_in_memory(case, tmp_path):
    model = case.load()
    model.original_model.generation_config.eos_token_id = [tiny.EOS, tiny.TURN]
    isv.export(model, steering(case.vectors), tmp_path / "out", "weights", transfer=True)
    assert hf.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [tiny.EOS, tiny.TURN]
