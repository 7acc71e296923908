"""The pretend devices refuse what CUDA refuses, and nothing else. Where there are two real GPUs, they are asked too."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.support.pretend_devices import DeviceError, pretend_devices

REFUSED = [
    "gpu + cpu",
    "gpu + other",
    "gpu * other[0]",
    "gpu.view(2, 2).T[0] @ cpu[:2]",
    "torch.cat([gpu, cpu])",
    "torch.stack([gpu[0], cpu[0]])",
    "torch.where(cpu > 1, gpu, 0)",
    "torch.nn.Linear(4, 4)(gpu)",
    "torch.nn.Linear(4, 4).to('cuda')(cpu)",
    "torch.nn.Embedding(4, 4).cuda()(cpu.long())",
    "cpu[0].add_(gpu[0])",
    "cpu[gpu.long()]",
    "other[gpu > 1]",
    "gpu.__setitem__(cpu.long(), cpu)",
    "gpu.index_select(0, cpu.long())",
    "gpu.gather(0, cpu.long())",
    "gpu.numpy()",
    "np.asarray(gpu.detach()[1:])",
    "torch.randn(4, device='cuda', generator=torch.Generator())",
    "torch.randn(4, generator=torch.Generator('cuda'))",
    "torch.multinomial(gpu, 1, generator=torch.Generator())",
]
ALLOWED = {  # with the device of the result
    "gpu * cpu[1]": "cuda:0",
    "cpu[1] * other": "cuda:1",
    "gpu[cpu.long()]": "cuda:0",
    "gpu[[0, 1]].max(0).values": "cuda:0",
    "cpu[gpu.long()[1]]": "cpu",
    "gpu.__setitem__(slice(4), cpu) or gpu": "cuda:0",
    "cpu.copy_(other)": "cpu",
    "gpu.to(other).half()": "cuda:1",
    "gpu.to(torch.float64).new_zeros(1)": "cuda:0",
    "torch.zeros_like(gpu, device='cpu')": "cpu",
    "torch.tensor([gpu[0], gpu[1]])": "cpu",
    "torch.as_tensor(cpu, device='cuda:1')": "cuda:1",
    "torch.from_numpy(gpu.cpu().numpy())": "cpu",
    "torch.nn.Parameter(other).data": "cuda:1",
    "torch.randn(4, device='cuda', generator=torch.Generator('cuda'))": "cuda:0",
    "torch.autograd.grad(other.requires_grad_().to(0).sum(), other)[0]": "cuda:1",
    "other.requires_grad_().to(0).square().sum().backward() or other.grad": "cuda:1",
}


@pytest.fixture(params=["pretend", "real"][: 1 + (torch.cuda.is_available() and torch.cuda.device_count() > 1)])
def names(request):
    with pretend_devices(2) if request.param == "pretend" else nullcontext():
        cpu = torch.arange(4.0)
        yield {"torch": torch, "np": np, "cpu": cpu, "gpu": cpu.cuda(), "other": cpu.to("cuda:1")}


@pytest.mark.parametrize("line", REFUSED)
def test_what_cuda_refuses_fails(names, line):
    pretending = torch.Generator.__module__.startswith("tests")
    with pytest.raises(DeviceError if pretending else (RuntimeError, TypeError)):
        eval(line, names)


@pytest.mark.parametrize("line", ALLOWED)
def test_what_cuda_allows_lands_where_it_would(names, line):
    assert str(eval(line, names).device) == ALLOWED[line]
    assert [str(names[name].device) for name in ("cpu", "gpu", "other")] == ["cpu", "cuda:0", "cuda:1"]


def test_values_are_real_and_a_move_is_a_copy(names):
    names["gpu"].mul_(2)
    assert (names["gpu"].tolist(), names["cpu"].tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])
    with torch.device("cuda:1"):
        assert (torch.ones(4) + names["other"]).tolist() == [1, 2, 3, 4]
