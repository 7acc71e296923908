"""Quantised weights are the same on every device."""

import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import MismatchError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.loading import origin_of
from isv_lens.models.quantized import same_rounding_everywhere
from isv_lens.run.ray_workers import _Recipe
from tests.support import tiny
from tests.support.pretend_devices import pretend_devices

bnb = pytest.importorskip("bitsandbytes")


def quantised(weight, device="cpu"):
    eight = bnb.nn.Int8Params(weight.index_fill(0, torch.tensor(1), 0), requires_grad=False).to(device)
    four = bnb.nn.Params4bit(weight.clone(), quant_type="nf4", compress_statistics=False).to(device)
    return [part.cpu() for part in (eight.data, eight.SCB, four.data, four.quant_state.absmax)]


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(256, 512), (7, 34)])
def test_the_bits_are_those_that_bitsandbytes_gives_on_a_cpu(device, dtype, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    with same_rounding_everywhere():
        ours = quantised(weight, device)
    torch.testing.assert_close(ours, quantised(weight), rtol=0, atol=0)


@pytest.mark.bridge
@pytest.mark.parametrize(("quantize", "kernel"), [("8bit", "int8_vectorwise_quant"), ("4bit", "quantize_4bit")])
def test_a_worker_whose_gpu_rounds_otherwise_passes_and_one_with_other_weights_fails(
    llama, tmp_path, monkeypatch, quantize, kernel
):
    stored = tiny.random_model(tiny.ARCHITECTURES["llama"][0]())
    model = isv.load_model(tiny.save(stored, tmp_path), device="cpu", quantize=quantize)
    recipe, exact = _Recipe(origin_of(model), ModelAdapter(model).info), getattr(bnb.functional, kernel)
    expected = isv.fit_vectors(model, llama.concept).mu

    def approximate(*args, **options):
        codes, *scales = exact(*args, **options)
        codes[0, 0] ^= 1
        return codes, *scales

    monkeypatch.setattr(bnb.functional, kernel, approximate)
    with pretend_devices(1):
        torch.testing.assert_close(isv.fit_vectors(recipe.load("auto"), llama.concept).mu, expected, atol=1e-4, rtol=0)
        stored.model.layers[2].mlp.up_proj.weight.data[3, 5] *= -1  # which changes no scale
        tiny.save(stored, tmp_path)
        with pytest.raises(MismatchError, match="differs from this model in the weights"):
            recipe.load("auto")
