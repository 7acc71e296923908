"""Choosing a device, on machines that a stand-in for `nvidia-smi` describes."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from isv_lens.core.errors import InputError
from isv_lens.models.devices import best_device, check_device, free_memory
from isv_lens.models.planning import plan_model

pytestmark = pytest.mark.skipif(os.name == "nt" or torch.cuda.is_available(), reason="needs sh, and no real GPU")
H100 = "NVIDIA H100 80GB HBM3, 550.54.15, 9.0"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(answer, cuda="13.0"):
        # A driver that is too old to know a field refuses the whole query.
        old = """case "$1" in *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;; esac"""
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n{old * (answer.count(",") == 1)}\necho "{answer}"\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return describe


@pytest.mark.parametrize(
    ("answer", "cuda", "message"),
    [
        (H100, "13.0", r"H100 80GB HBM3: CUDA 13.0 needs driver 580 or later, and this is 550.*\+cu126 .*whl/cu126`"),
        ("NVIDIA B200, 570.86, 10.0", "13.0", "Update the NVIDIA driver to 580"),
        ("NVIDIA L4, 580.65.06, 8.9", None, r"built without CUDA.*\+cu130"),
        ("Tesla V100, 580.65.06, 7.0", None, r"built without CUDA.*\+cu126"),
        ("Tesla T4, 470.57.02", "12.6", "needs driver 525 or later, and this is 470. Update the NVIDIA driver"),
        (H100, "12.6", "does not start on driver 550"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "reboot"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, answer, cuda, message):
    machine(answer, cuda)
    with pytest.raises(InputError, match=f"{message}.*--device cpu"):
        best_device()


def test_a_gpu_that_is_too_old_for_the_build_gets_the_install_line(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    for name, answer in (("is_available", True), ("get_device_capability", (7, 0)), ("get_device_name", "V100")):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with pytest.raises(InputError, match=r"no kernels for this machine's V100.*\+cu126"):
        best_device()


def test_only_the_cpu_by_name_gets_past_it(machine, llama, monkeypatch):
    machine(f"{H100}\n{H100}")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # torch asks the driver for this, and not CUDA
    for device in (None, "auto", "cuda", "cuda:1"):
        with pytest.raises(InputError, match="needs driver 580"):
            plan_model(llama.folder, device)
    assert plan_model(llama.folder, "cpu").device == "cpu"


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_leave_the_cpu(machine, monkeypatch, hidden):
    machine(H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert best_device() == check_device("auto") == "cpu"


def test_a_machine_without_a_gpu_gets_the_cpu(machine):
    assert best_device() == "cpu"
    for answer in ("No devices were found", "NVIDIA-SMI has failed because it couldn't communicate with the driver."):
        machine(answer)
        assert best_device() == "cpu"


@pytest.mark.parametrize(("available", "used", "free"), [(20, 4, 17), (5, 4, 7), (5, 23, 0)])
def test_mps_gets_no_more_than_metal_recommends_or_the_machine_has(monkeypatch, available, used, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 21)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: used)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: used + 2)
    assert free_memory("mps") == free
