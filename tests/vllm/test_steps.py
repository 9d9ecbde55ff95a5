"""The kinds of step that a scheduler makes, beyond the chunks and mixed steps of every test."""

from types import SimpleNamespace

import pytest
import small_models
import torch
from engines import FP16, forked, generate, largest_gap, prompts, start


def shared_prefix(folder):
    served, twin = small_models.write(folder, "qwen3_moe", "modelopt")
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
    served, twin = small_models.write(folder, "llama", "modelopt")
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


SCALES = SimpleNamespace(_k_scale=torch.tensor(0.25), _v_scale=torch.tensor(2.0))


def as_cached(x, scale, cache_type):
    if cache_type == "auto":
        return x.double()
    return (x.float() / scale).to(torch.float8_e4m3fn).double() * scale


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_a_step_padded_as_for_a_full_graph(cache_type):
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

    layer = TilefishAttention(heads, dim, dim**-0.5, heads, kv_cache_dtype=cache_type)
    cache = torch.full((4, heads, 16, 2 * dim * (1 if cache_type == "fp8" else 2)), 255).byte()
    stored = cache if cache_type == "fp8" else cache.view(torch.float16)  # NaN either way
    keys, values, q = torch.randn(3, 34, heads, dim).half()
    slots = torch.tensor([*range(32, 48), *range(16, 20), *range(48, 57), -1, -1, -1])
    layer.do_kv_cache_update(SCALES, keys, values, stored, slots)
    assert (cache[0] == 255).all() and (cache[3, :, 9:] == 255).all()
    out = layer.forward(SCALES, q[:tokens], None, None, stored, step, torch.nan * q[:tokens])
    keys = as_cached(keys, SCALES._k_scale, cache_type)
    values = as_cached(values, SCALES._v_scale, cache_type)
    for row, seen in enumerate([slice(0, 20), *(slice(20, 21 + i) for i in range(9))]):
        logits = torch.einsum("hd,khd->hk", q[row].double(), keys[seen].double()) * dim**-0.5
        expected = torch.einsum("hk,khd->hd", logits.softmax(-1), values[seen].double())
        torch.testing.assert_close(out[row].double(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_mla_verifies_two_tokens_for_each_request(cache_type):
    from tilefish.vllm._mla import TilefishMLA

    torch.manual_seed(0)
    cache, q = torch.randn(3, 16, 576).half(), torch.randn(4, 2, 576).half()
    latents = as_cached(cache, SCALES._k_scale, cache_type)
    if cache_type == "fp8":
        cache = (latents / SCALES._k_scale).to(torch.float8_e4m3fn)
    table, lengths = torch.tensor([[2, 0], [1, 0]]).int(), torch.tensor([20, 5]).int()
    step = SimpleNamespace(decode=SimpleNamespace(block_table=table, seq_lens=lengths))
    layer = SimpleNamespace(kv_cache_dtype=cache_type, kv_lora_rank=512, scale=0.05)
    out, _ = TilefishMLA.forward_mqa(layer, q.split([512, 64], -1), cache, step, SCALES)
    for row, seen in enumerate((19, 20, 4, 5)):
        keys = latents[table[row // 2]].flatten(0, 1)[:seen]
        expected = (q[row].double() @ keys.T * 0.05).softmax(-1) @ keys[:, :512]
        torch.testing.assert_close(out[row].double(), expected, rtol=2e-3, atol=2e-3)
