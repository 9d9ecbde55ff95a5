"""Block-sparse attention against fp64 under the same blocks as a dense mask."""

import pytest
import torch

import reference as ref
import tilefish
from reference import assert_attention, ints, qkv
from tilefish import KeyBlocks

F16 = torch.float16


def as_mask(kept, block, q, k):
    heads = kept.repeat_interleave(q.shape[2] // kept.shape[1], 1)
    mask = heads.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)
    return mask[..., : q.shape[1], : k.shape[1]]


def drawn(device, block, batch=2, heads=4):
    return torch.rand(batch, heads, -(-300 // block[0]), -(-500 // block[1]), device=device) < 0.5


@pytest.mark.parametrize("block", [(64, 64), (64, 128), (128, 64), (128, 128)])
@pytest.mark.parametrize(("batch", "heads"), [(2, 4), (2, 2), (1, 1)])
def test_lists_of_each_head_kv_head_or_for_all(device, dtype, block, batch, heads):
    q, k, v = qkv(device, dtype, 2, 300, 500)
    kept = drawn(device, block, batch, heads)
    lists = KeyBlocks.from_mask(kept, block)
    out, lse = tilefish.attention(q, k, v, key_blocks=lists, return_lse=True)
    want, want_lse = ref.attention(q, k, v, mask=as_mask(kept, block, q, k))
    assert_attention(out, want, lse, want_lse)


@pytest.mark.parametrize("page", [1, 16])
def test_with_causality_lengths_and_pages(device, page):
    q, k, v = qkv(device, F16, 2, 300, 512)
    kept, lengths = drawn(device, (128, 128)), ints(device, [500, 333])
    k_pages, v_pages, table = ref.paged(k, v, page)
    out = tilefish.attention(
        q, k_pages, v_pages, causal=True, kv_lengths=lengths, block_table=table,
        key_blocks=KeyBlocks.from_mask(kept),
    )  # fmt: skip
    mask = as_mask(kept, (128, 128), q, k)
    assert_attention(out, ref.attention(q, k, v, causal=True, kv_lengths=lengths, mask=mask)[0])


def test_a_bad_index_is_skipped_and_a_repeated_one_counts_once(device):
    q, k, v = qkv(device, F16, 2, 300, 500)
    indices = ints(device, [3, -1, 1, 4, 2**31 - 1, 3, 0]).view(1, 1, 1, -1)
    out = tilefish.attention(q, k, v, key_blocks=KeyBlocks(indices, ints(device, [[[6]]])))
    mask = torch.arange(500, device=device) // 128 % 2 == 1
    assert_attention(out, ref.attention(q, k, v, mask=mask)[0])


@pytest.mark.unpoisoned
def test_compiled(device):
    q, k, v = qkv(device, F16, 2, 300, 500)
    kept = drawn(device, (128, 128))

    def call():
        return tilefish.attention(q, k, v, key_blocks=KeyBlocks.from_mask(kept))

    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())


def test_refusals():
    q, k, v = qkv("cpu", F16, 2, 300, 500)
    lists = KeyBlocks.from_mask(drawn("cpu", (128, 128)))
    with pytest.raises(TypeError, match="key_blocks"):
        tilefish.attention(q, k, v, key_blocks=lists.indices)
    with pytest.raises(ValueError, match="expected 1 or query blocks = 5"):
        tilefish.attention(q, k, v, key_blocks=lists._replace(block=(64, 128)))
    with pytest.raises(NotImplementedError, match="key_block is 32"):
        tilefish.attention(q, k, v, key_blocks=lists._replace(block=(128, 32)))
    with pytest.raises(ValueError, match="expected a pair"):
        tilefish.attention(q, k, v, key_blocks=lists._replace(block=128))
    with pytest.raises(ValueError, match="expected bool"):
        KeyBlocks.from_mask(lists.indices)
