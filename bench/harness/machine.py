"""What a record says about the device and the code that it measured."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import machine_code
import torch

import tilefish

PACKAGES = {
    "Triton": "triton",
    "vLLM": "vllm",
    "fa3-fwd": "fa3-fwd",
    "FlashInfer": "flashinfer-python",
    "Humming": "humming-kernels",
}


def is_portable(device: torch.device) -> bool:
    """Whether this process runs the portable kernels: by TILEFISH_ARCH, or for want of a Hopper."""
    names = tilefish.variants("attention", device)
    return device.type == "cuda" and not any(name.startswith("sm90") for name in names)


def _cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()}, {torch.get_num_threads()} threads"


def _gpu_versions(library: Path) -> dict[str, str]:
    compilers = re.findall(rb"Cuda compilation tools, release \S+ V([\d.]+)", library.read_bytes())
    return {
        "nvcc": compilers[0].decode() if compilers else "unknown",
        "cuDNN": str(torch.backends.cudnn.version()),
    } | {
        name: found.version
        for name, package in PACKAGES.items()
        for found in list(metadata.distributions(name=package))[:1]
    }


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"Tilefish": tilefish.__version__, "PyTorch": str(torch.__version__)}
    if device.type == "cpu":
        return {"backend": "cpu", "device": _cpu_name(), "versions": versions, "kernels": {}}
    library = next(Path(tilefish.__file__).parent.glob("libtilefish.so*"))
    return {
        "backend": "cuda",
        "device": torch.cuda.get_device_name(device) + ", portable kernels" * is_portable(device),
        "versions": versions | _gpu_versions(library),
        "kernels": machine_code.hashes(library),
    }
