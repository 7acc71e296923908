"""Each format is right or refused on heads of several widths, hybrids, attention sinks and scaled MLPs."""

import json

import pytest

import isv_lens as isv
from isv_lens.core.errors import MismatchError, ModelError
from tests.exporting.support import assert_steered, script
from tests.support import tiny
from tests.support.case import small_concept
from tests.support.families import tiny_config
from tests.support.plain import Plain

pytestmark = [pytest.mark.bridge, pytest.mark.usefixtures("unmeasured"), pytest.mark.filterwarnings("ignore:vLLM")]
NAMES = ["gemma4", "qwen3.5", "gpt-oss", "granite"]


def in_every_layer(case):
    return [head for head in case.vectors.shape.all_heads() if head.head == 1]


@pytest.mark.parametrize("name", [*NAMES, "gemma4-moe"])
def test_hooks(cases, wide, name, tmp_path):
    case, mlp, resid = cases(name), wide(name, "mlp"), wide(name, "resid")
    bundle = isv.steer(case.vectors, in_every_layer(case), 3) + isv.ablate(case.vectors, (1, 2))
    bundle += isv.steer(mlp, 0, 2) + isv.clamp(mlp, 2, 1.0) + isv.clamp(resid, 1, 2.0)
    tokens = isv.tokenize(case.model, "Why?")
    with script(isv.export(case.model, bundle, tmp_path / "out")).apply(case.plain.model):
        assert_steered(case.plain.model(tokens).logits, case.model, bundle, tokens)


def test_hooks_refuse_a_model_whose_heads_differ_only_in_some_layers(cases, tmp_path):
    case = cases("gemma4")
    steering = script(isv.export(case.model, isv.steer(case.vectors, (1, 1), 3), tmp_path / "out"))
    with pytest.raises(ValueError, match="These vectors are for"):
        steering.apply(tiny.random_model(tiny.gemma4_text(global_head_dim=8)))


@pytest.mark.parametrize("name", NAMES)
def test_weights(cases, wide, name, tmp_path):
    case, mlp = cases(name), isv.steer(wide(name, "mlp"), 2, 2)
    bundle = isv.steer(case.vectors, in_every_layer(case), 3) + (mlp if name == "granite" else [])
    done, tokens = isv.export(case.model, bundle, tmp_path / "out", "weights"), isv.tokenize(case.model, "Why?")
    assert_steered(Plain(done.path).model(tokens).logits, case.model, bundle, tokens)
    (architecture,) = json.loads((done.path / "config.json").read_text())["architectures"]
    assert architecture.startswith("Steered") == (name != "granite")
    if name != "granite":
        with pytest.raises(ModelError, match=r"normalises|cannot declare"):
            isv.export(case.model, mlp, tmp_path / "mlp", "weights")
        ablation = isv.ablate(wide(name, "resid"), 1, every_layer=True)
        with pytest.raises(ModelError, match="No whole-model ablation"):
            isv.export(case.model, ablation, tmp_path / "all", "weights", whole_model=True)


@pytest.mark.parametrize("name", NAMES)
def test_gguf(cases, wide, name, tmp_path):
    model, bundle, mlp = cases(name).model, isv.steer(wide(name, "resid"), 1, 2), isv.steer(wide(name, "mlp"), 2, 2)
    if name == "gemma4":
        with pytest.raises(ModelError, match="does more after its MLP"):
            isv.export(model, mlp, tmp_path / "mlp", "gguf")
    check = isv.export(model, bundle if name == "gemma4" else bundle + mlp, tmp_path / "out", "gguf").check
    assert check.error < 1e-5 < 1e-2 < check.effect


def test_a_model_that_calls_its_unembedding_the_decoder_is_known_and_exported_whole(tmp_path):
    plain = tiny.random_model(tiny_config("modernbert-decoder"))
    model = isv.load_model(tiny.save(plain, tmp_path / "base"), device="cpu")
    vectors, tokens = isv.fit_vectors(model, small_concept(), site="resid"), isv.tokenize(model, "Why?")
    bundle = isv.steer(vectors, 1, 5)
    with script(isv.export(model, bundle, tmp_path / "out")).apply(plain):
        assert_steered(plain(tokens).logits, model, bundle, tokens)
    next(plain.model.layers[2].mlp.parameters()).data *= 2
    with pytest.raises(MismatchError, match="weights"):
        isv.generate(isv.load_model(tiny.save(plain, tmp_path / "tuned"), device="cpu"), "Why?", bundle)
