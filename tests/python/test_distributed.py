"""tilefish.distributed over gloo on loopback, against one rank and against fp64."""

import os
import subprocess
import sys

import pytest
from torch import distributed as dist

import ranks

pytestmark = pytest.mark.skipif(
    not (dist.is_available() and dist.is_gloo_available()), reason="this PyTorch lacks gloo"
)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_two_and_four_ranks(tmp_path):
    command = [sys.executable, ranks.__file__, tmp_path / "store"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(f"passed with {count} ranks") for count in (2, 4)] == [4, 4]


def test_one_rank(device, tmp_path):
    ranks.join(tmp_path / "store", 0, 1)
    try:
        ranks.check_attention(None, device)
        ranks.check_mlp(None, device)
    finally:
        dist.destroy_process_group()
