"""Sets the environment before anything imports vLLM, which must stay on this machine.

Engines run on the CPU, or with TILEFISH_TEST_DEVICE=cuda on a GPU.
"""

import os
import sys
import tempfile
from pathlib import Path

import tomllib

HERE = Path(__file__).parent
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip
IN_THIS_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
DEVICES = {
    "cpu": {
        "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    },
    "cuda": {"VLLM_USE_FLASHINFER_SAMPLER": "0"},
}  # fmt: skip
DEVICE = os.environ.setdefault("TILEFISH_TEST_DEVICE", "cpu")
if DEVICE not in DEVICES:
    raise ValueError(f"TILEFISH_TEST_DEVICE is {DEVICE!r}; expected cpu or cuda")


def _entry_points(folder):
    """The build folder is no installed package. This one declares what pyproject.toml does."""
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"]
    if DEVICE == "cpu":
        groups["vllm.platform_plugins"] = {"cpu": "cpu_entry:platform"}
    (folder / "cpu_entry.py").write_text("def platform(): return 'cpu_platform.Platform'\n")
    info = folder / "tilefish_tests-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tilefish-tests\nVersion: 0\n")
    with open(info / "entry_points.txt", "w") as file:
        for group, entries in groups.items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)


_scratch = tempfile.TemporaryDirectory(prefix="tilefish-vllm-")
_entry_points(Path(_scratch.name))
_paths = [_scratch.name, str(HERE), str(HERE.parent / "python"), str(HERE.parents[1] / "bench")]
sys.path += _paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_paths]))
os.environ |= PRIVATE | IN_THIS_PROCESS | DEVICES[DEVICE]
os.environ["VLLM_CACHE_ROOT"] = f"{_scratch.name}/cache"
for _name in ("TILEFISH_VLLM", "TILEFISH_VLLM_PRECISION"):
    os.environ.pop(_name, None)
