"""What a record says about the machine and the code that it measured."""

import json
import os
import platform
import subprocess
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tilefish

from .record import Record


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def git_commit() -> str | None:
    """HEAD, marked if anything but the results differs from it."""
    commit = _output("git", "rev-parse", "--short=12", "HEAD")
    changes = _output("git", "status", "--porcelain", "--", ":/", ":(top,exclude)bench/results")
    return f"{commit}-dirty" if commit and changes else commit


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def _gpu_versions() -> dict[str, str | None]:
    drivers = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return {
        "CUDA": torch.version.cuda,
        "cuDNN": str(torch.backends.cudnn.version()),
        "Triton": next((found.version for found in metadata.distributions(name="triton")), None),
        "driver": drivers.split()[0] if drivers else None,
    }


def new_record(device: torch.device, commit: str) -> Record:
    on_gpu = device.type == "cuda"
    versions = {"Tilefish": tilefish.__version__, "PyTorch": str(torch.__version__)}
    return {
        "backend": device.type,
        "device": torch.cuda.get_device_name(device) if on_gpu else _cpu_name(),
        "versions": versions | (_gpu_versions() if on_gpu else {}),
        "commit": commit,
        "date": datetime.now(timezone.utc).strftime("%Y-%m-%d"),
        "check": None,
        "rows": [],
    }


def check_verdict(command: Path, backend: str) -> dict[str, Any]:
    """Runs `tilefish check`, and keeps its status and the totals of its report."""
    try:
        done = subprocess.run(
            [command, "check", "--device", backend, "--json"],
            capture_output=True,
            text=True,
            timeout=300,
            env=os.environ | {"TILEFISH_LOG": "0"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"verdict": "not run", "reason": str(error)}
    try:
        totals = {k: v for k, v in json.loads(done.stdout).items() if not isinstance(v, list)}
    except (ValueError, AttributeError):
        return {"verdict": "failed", "reason": done.stderr.strip()[-240:] or "it printed no JSON"}
    return {"verdict": "failed" if done.returncode else "passed", "totals": totals}
