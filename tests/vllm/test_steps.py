"""The kinds of step that a scheduler makes, beyond the chunks and mixed steps of every test."""

from types import SimpleNamespace

import checkpoints
import torch
from engines import FP16, forked, generate, largest_gap, prompts, start


def shared_prefix(folder):
    served, twin = checkpoints.write(folder, "qwen3_moe", "modelopt")
    llm = start(served, enable_prefix_caching=True)
    first, tail = prompts((70, 9))
    generate(llm, [first])
    results = generate(llm, [first[:50] + tail, first + tail])
    return largest_gap(twin, results), [cached for *_, cached in results]


def test_prefix_caching(tmp_path):
    gap, cached = forked(shared_prefix, tmp_path, TILEFISH_VLLM="all")
    assert gap < FP16
    assert cached == [48, 64]


def speculate(folder):
    served, twin = checkpoints.write(folder, "llama", "modelopt")
    draft = {"method": "draft_model", "model": str(served), "num_speculative_tokens": 3}
    llm = start(served, speculative_config=draft, disable_log_stats=False)
    gap = largest_gap(twin, generate(llm, prompts((5, 30)), new_tokens=8))
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return gap, *(counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))


def test_speculative_decoding(tmp_path):
    """The model drafts for itself, so a draft that is refused would show a fault."""
    gap, drafted, accepted = forked(speculate, tmp_path, TILEFISH_VLLM="all")
    assert gap < FP16
    assert accepted >= 0.75 * drafted > 0


def test_a_step_padded_as_for_a_full_graph():
    """The metadata is built once at full capacity, and then its buffers change, as in a replay."""
    from tilefish.vllm._attention import TilefishAttention, TilefishBuilder

    torch.manual_seed(0)
    tokens, heads, dim, starts, lengths = 16, 2, 32, [0, 1, 10, 10, 10], [20, 9, 0, 0]
    common = SimpleNamespace(
        causal=True, num_actual_tokens=tokens, max_query_len=tokens,
        query_start_loc=torch.arange(0, 17, 4).int(), seq_lens=torch.full((4,), 4).int(),
        block_table_tensor=torch.zeros(4, 2).int(),
    )  # fmt: skip
    step = TilefishBuilder(None, [], None, "cpu").build_for_cudagraph_capture(common)
    common.query_start_loc[:], common.seq_lens[:] = torch.tensor(starts), torch.tensor(lengths)
    common.block_table_tensor[:2] = torch.tensor([[2, 1], [3, 0]])

    layer = TilefishAttention(heads, dim, dim**-0.5, heads)
    cache = torch.full((4, heads, 16, 2 * dim), torch.nan).half()
    keys, values, q = torch.randn(3, 32, heads, dim).half()
    slots = torch.tensor([*range(32, 48), *range(16, 20), *range(48, 57), -1, -1, -1])
    layer.do_kv_cache_update(None, keys, values, cache, slots)
    assert cache[0].isnan().all() and cache[3, :, 9:].isnan().all()
    out = layer.forward(None, q[:tokens], None, None, cache, step, torch.nan * q[:tokens])
    for row, seen in enumerate([slice(0, 20), *(slice(20, 21 + i) for i in range(9))]):
        logits = torch.einsum("hd,khd->hk", q[row].double(), keys[seen].double()) * dim**-0.5
        expected = torch.einsum("hk,khd->hd", logits.softmax(-1), values[seen].double())
        torch.testing.assert_close(out[row].double(), expected, rtol=2e-3, atol=2e-3)
