"""Runs each test on the CPU and on CUDA, with fixed seeds and with poisoned new memory."""

import os
from pathlib import Path

import pytest
import torch

from reference import SCHEMES


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture
def samples():
    if "TILEFISH_SAMPLES" not in os.environ:
        pytest.skip("TILEFISH_SAMPLES does not name the folder of sample files")
    return Path(os.environ["TILEFISH_SAMPLES"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned_allocations(request, monkeypatch):
    """The package's outputs and workspaces start as NaN, or as bytes that read as NaN."""
    if request.node.get_closest_marker("unpoisoned"):
        return

    def poisoning(allocate):
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if x.dtype == torch.float8_e4m3fn:  # which PyTorch 2.5 cannot fill
                x.view(torch.uint8).fill_(255)
                return x
            return x.fill_(float("nan") if x.is_floating_point() else -1 if x.is_signed() else 255)

        return wrapper

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
