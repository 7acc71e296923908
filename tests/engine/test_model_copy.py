import pytest
import torch

from isv_lens.engine.model_copy import _convolve


@pytest.mark.parametrize("rows", [1, 4, 64, 65])
@pytest.mark.parametrize("biased", [False, True])
def test_a_convolution_is_the_linear_layer_whichever_side_is_the_kernel(rows, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(2, rows, 192, requires_grad=True), torch.randn(160, 192)
    bias = torch.randn(160) if biased else None
    found, expected = _convolve(weight, bias, x), torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    slopes = (torch.autograd.grad(y.square().mean(), x)[0] for y in (found, expected))
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=1e-3)
