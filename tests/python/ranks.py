"""What each rank checks. `python ranks.py STORE` runs four ranks, as one group and as two pairs."""

import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist

import reference as ref
import tilefish
from tilefish.distributed import TensorParallelMLP, sharded_attention
from tilefish.nn import GatedMLP, NVFP4GatedMLP, NVFP4Linear, QuantizedLinear

F16 = torch.float16
SHARDS = {1: [60], 2: [53, 7], 4: [25, 0, 31, 4]}


def check_attention(group, device):
    rank, lengths = dist.get_rank(group), SHARDS[dist.get_world_size(group)]
    q, k, v = ref.qkv(device, F16, 2, 20, 60)
    own = [x.split(lengths, dim=1)[rank] for x in (k, v)]
    mask, sinks = torch.rand(20, 60, device=device) < 0.5, ref.randn(device, F16, 4)
    for options in (
        {},
        {"causal": True, "sinks": sinks, "softcap": 3.0, "scale": 0.2},
        {"causal": True, "window": (9, 0), "mask": mask, "sinks": sinks},
        {"window": (0, 5)},
        {"window": (30, -1)},
    ):
        local = options | ({"mask": mask.split(lengths, 1)[rank]} if "mask" in options else {})
        want, want_lse = ref.attention(q, k, v, **options)
        single = tilefish.attention(q, k, v, **options)
        for known in (None, lengths):
            out, lse = sharded_attention(q, *own, group=group, shard_lengths=known, **local)
            ref.assert_attention(out, want, lse, want_lse)
            ref.assert_attention(out, single.double())

    used = ref.ints(device, [60, 27])
    local = (used - sum(lengths[:rank])).clamp(0, lengths[rank])
    out = sharded_attention(q, *own, group=group, kv_lengths=local)[0]
    ref.assert_attention(out, ref.attention(q, k, v, kv_lengths=used)[0])
    with pytest.raises(NotImplementedError, match="kv_lengths"):
        sharded_attention(q, *own, group=group, kv_lengths=local, causal=True)
    with pytest.raises(ValueError, match="shard_lengths is"):
        sharded_attention(q, *own, group=group, causal=True, shard_lengths=[99] * len(lengths))


def random_mlp(device, scheme, inner):
    gate, up, down = (
        ref.random_plain(scheme, device, *shape, global_scale=scale)
        for shape, scale in (((inner, 64), 0.02), ((inner, 64), 0.1), ((48, inner), 0.05))
    )
    kind, linear = (
        (NVFP4GatedMLP, NVFP4Linear) if scheme == "nvfp4" else (GatedMLP, QuantizedLinear)
    )
    return kind(*(linear(x, ref.randn(device, F16, x.shape[0])) for x in (gate, up, down)))


def check_mlp(group, device):
    """Seven blocks do not divide evenly among 2 or 4 ranks, and INT4's last is short."""
    ranks, x = dist.get_world_size(group), ref.randn(device, F16, 2, 5, 64)
    for scheme, block, inner in (("nvfp4", 16, 112), ("mxfp4", 32, 224), ("int4-64", 64, 400)):
        mlp = random_mlp(device, scheme, inner)
        parallel = TensorParallelMLP(mlp, group)
        assert abs(parallel.shard.down_proj.in_features - inner / ranks) < block
        torch.testing.assert_close(parallel(x), mlp(x), rtol=1e-3, atol=1e-3)
    if ranks > 1:
        with pytest.raises(ValueError, match="16 for each"):
            TensorParallelMLP(random_mlp(device, "nvfp4", 16), group)


def join(store, rank, ranks):
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=ranks, rank=rank
    )


def run(rank, store):
    join(store, rank, 4)
    pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    for group in (None, pairs[rank % 2]):
        torch.manual_seed(0)
        check_attention(group, "cpu")
        check_mlp(group, "cpu")
        sys.stdout.write(f"passed with {dist.get_world_size(group)} ranks\n")
        sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking before any thread exists imports PyTorch once.
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=4, start_method="fork")
