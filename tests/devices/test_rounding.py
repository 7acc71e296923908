"""Quantised weights are the same on every device."""

import pytest
import torch

from isv_lens.models.quantized import same_rounding_everywhere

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
