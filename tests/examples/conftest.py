"""Puts bench/ and examples/ on the path, and runs tests on the CPU and on CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "bench"), str(ROOT / "examples")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def script():
    """Runs a script of the checkout as a user would."""

    def run(name, *arguments):
        command = [sys.executable, ROOT / name, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    return run
