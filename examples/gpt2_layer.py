"""Runs one layer of GPT-2 through the three operators, and compares each with PyTorch in fp64.

The layer's real q, k and v go through attention. Its MLP's input goes through the dual GEMM, with
the halves of c_fc quantised as gate and up, and its hidden state through c_proj, block-pruned.
PyTorch gets the same quantised and pruned weights, so the differences are the kernels' own.

For a machine with no network, --save the tensors on one that has it, and --load them there.
"""

import argparse
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

import tilefish

MODEL = "openai-community/gpt2"
TENSORS = ("q", "k", "v", "mlp_input", "mlp_hidden", "c_fc", "c_proj")
TOLERANCE = 2e-3
TEXT = (
    "The tilefish lives on the edge of the continental shelf, where it digs burrows in the clay. "
    "In the spring of 1882, ships bound for New York sailed for miles through dead ones, killed by "
    "a sudden flow of cold water, and for ten years none was caught. Then they came back. "
)


def fetch_layer(layer: int) -> dict[str, Tensor]:
    """What the layer sees and holds while the model reads TEXT. Weights are [out, in]."""
    from transformers import AutoModel, AutoTokenizer  # not needed with --load

    model = AutoModel.from_pretrained(MODEL).eval()
    block = model.h[layer]
    seen: dict[str, Tensor] = {}
    block.attn.c_attn.register_forward_hook(lambda _, __, qkv: seen.update(qkv=qkv))
    block.mlp.c_fc.register_forward_pre_hook(lambda _, x: seen.update(mlp_input=x[0][0]))
    block.mlp.c_proj.register_forward_pre_hook(lambda _, x: seen.update(mlp_hidden=x[0][0]))
    model(**AutoTokenizer.from_pretrained(MODEL)(TEXT * 6, return_tensors="pt"))

    q, k, v = seen.pop("qkv").unflatten(-1, (3, model.config.n_head, -1)).unbind(2)
    seen.update(q=q, k=k, v=v, c_fc=block.mlp.c_fc.weight.T, c_proj=block.mlp.c_proj.weight.T)
    return {name: seen[name].half().contiguous() for name in TENSORS}


def run_attention(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    out = tilefish.attention(q, k, v, causal=True)
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    return out, functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def run_dual_gemm(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    x = tensors["mlp_input"]
    gate, up = (tilefish.quantize(half, "nvfp4") for half in tensors["c_fc"].chunk(2))
    gated, linear = (x.double() @ w.dequantize().double().T for w in (gate, up))
    out = tilefish.gemm(x, gate.prepack(), b2=up.prepack())
    return out, functional.silu(gated) * linear


def run_block_sparse(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    x = tensors["mlp_hidden"]
    pruned = tilefish.prune_blocks(tensors["c_proj"], block=64, sparsity=0.5)
    out = x.new_empty(len(x), len(pruned))
    tilefish.bsr_matmul(tilefish.BlockSparse(pruned, block=64), x.T, out=out.T)
    return out, x.double() @ pruned.double().T


def agrees(name: str, out: Tensor, expected: Tensor) -> bool:
    """Whether every element is within rtol = atol = TOLERANCE."""
    error = float(((out - expected).abs() / (1 + expected.abs())).max())
    verdict = "agrees" if error <= TOLERANCE else "DISAGREES"
    print(f"{name:<18} {list(out.shape)!s:<18} error {error:.1e} of {TOLERANCE:.0e}: {verdict}")
    return error <= TOLERANCE


def load_layer(path: Path) -> dict[str, Tensor]:
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if missing := [name for name in TENSORS if name not in tensors]:
        sys.exit(f"{path} has no {', '.join(missing)}; expected a file from --save")
    return tensors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=default_device, help=f"default: {default_device}")
    parser.add_argument("--layer", type=int, choices=range(12), default=5, help="default: 5")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, metavar="FILE", help="also write the tensors")
    files.add_argument("--load", type=Path, metavar="FILE", help="read them; download nothing")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"--device is {arguments.device}, but PyTorch sees no GPU")

    torch.set_grad_enabled(False)
    tensors = load_layer(arguments.load) if arguments.load else fetch_layer(arguments.layer)
    if arguments.save:
        save_file(tensors, arguments.save)
    tensors = {name: x.to(arguments.device) for name, x in tensors.items()}
    verdicts = [
        agrees("attention", *run_attention(tensors)),
        agrees("NVFP4 dual GEMM", *run_dual_gemm(tensors)),
        agrees("block-sparse GEMM", *run_block_sparse(tensors)),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
