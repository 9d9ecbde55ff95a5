"""route_sdpa takes the calls that Tilefish can serve, and leaves PyTorch the others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tilefish
from reference import assert_attention, randn

F16 = torch.float16


def test_served_calls(device):
    q, (k, v) = randn(device, F16, 2, 4, 9, 32), randn(device, F16, 2, 2, 2, 21, 32)
    shown = torch.ones(9, 21, dtype=torch.bool, device=device).tril(12)
    wide = q.double(), k.double(), v.double()
    for options in ({}, {"is_causal": True, "scale": 0.3}, {"attn_mask": shown}):
        with tilefish.route_sdpa() as routed:
            out = sdpa(query=q, key=k, value=v, enable_gqa=True, **options)
        assert (routed.served, routed.declined) == (1, {})
        assert out.equal(tilefish.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options))
        assert_attention(out, sdpa(*wide, enable_gqa=True, **options))
    with routed:
        out = sdpa(q, k, v, causal_lower_right(9, 21), enable_gqa=True)
    assert_attention(out, sdpa(*wide, shown, enable_gqa=True))
    sdpa(q, q, q)
    assert routed.served == 2


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_other_calls_get_pytorchs_result():
    q, wide = randn("cpu", F16, 1, 2, 9, 32), randn("cpu", F16, 1, 1, 4, 520)
    learning = q.clone().requires_grad_()
    calls = {
        "dropout": (q, q, q, None, 0.5),
        "gradients": (q, learning, q),
        "type torch.float32": (q.float(),) * 3,
        "head dims": (wide,) * 3,
        "head dims that differ": (q, q, q[..., :8]),
    }
    for reason, arguments in calls.items():
        torch.manual_seed(1)
        with tilefish.route_sdpa() as routed:
            got = sdpa(*arguments)
        torch.manual_seed(1)
        assert got.equal(sdpa(*arguments)) and got.requires_grad == (reason == "gradients")
        assert not routed.served and reason in next(iter(routed.declined))
    with tilefish.route_sdpa() as routed:
        got = torch.vmap(sdpa)(q, q, q)
    assert got.equal(torch.vmap(sdpa)(q, q, q)) and "no memory" in next(iter(routed.declined))
    with pytest.raises(RuntimeError, match="dtype"), tilefish.route_sdpa():
        sdpa(q, q.bfloat16(), q)


def test_autocast_and_other_threads():
    q = randn("cpu", F16, 1, 2, 9, 32)
    with tilefish.route_sdpa() as routed, ThreadPoolExecutor(1) as pool:
        pool.submit(sdpa, q, q, q).result()
        assert not routed.served
        with torch.autocast("cpu", torch.bfloat16):
            assert sdpa(q, q, q).dtype == sdpa(q.float(), q, q).dtype == torch.bfloat16
    assert routed.served == 2


@pytest.mark.unpoisoned
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.compile traces such contexts from 2.6")
def test_a_compiled_function():
    q, targets = randn("cpu", F16, 1, 2, 9, 32), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def both(q):
        return sdpa(q, q, q), sdpa(q.float(), q.float(), q.float())

    with tilefish.route_sdpa():
        ours, theirs = torch.compile(both, fullgraph=True, backend=backend)(q)
    assert sum("tilefish" in target for target in targets) == 1
    assert_attention(ours, theirs.double())
