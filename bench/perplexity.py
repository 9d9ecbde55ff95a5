"""Measures what each 4-bit format and precision does to a real model's perplexity, on the CPU.

The default text is the documentation topics that ship with Python, in `pydoc_data`. Windows are
spread evenly over it, and every form of the model scores the same ones.

Only a Hopper GPU multiplies in FP8, so here PyTorch rounds both sides by the rule in tilefish.h,
and sums in fp32. No kernel multiplies INT4 in FP8: that form shows what one would cost.
"""

import argparse
import hashlib
import json
import math
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from render.perplexity import FORMAT
from torch import Tensor

import tilefish.transformers
from tilefish import INT4, MXFP4, NVFP4, Quantized
from tilefish.nn import QuantizedLinear, fuse_mlps

FORMATS = ("nvfp4", "mxfp4", "int4")


def read_text(path: Path | None) -> tuple[str, str]:
    """The text, and what it is."""
    if path:
        return path.read_text(encoding="utf-8"), path.name
    from pydoc_data.topics import topics

    text = "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    return text, f"pydoc_data.topics of Python {platform.python_version()}"


def losses(model: Any, windows: Tensor) -> list[float]:
    """Each window's mean loss, whose exponential is its perplexity."""
    with torch.inference_mode():
        return [float(model(ids, labels=ids, use_cache=False).loss) for ids in windows[:, None]]


def _rounded(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def rows_in_fp8(x: Tensor) -> Tensor:
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp_min(2.0**-126)
    return _rounded(x.float() * (1 / scale)) * scale


def weights_in_fp8(matrix: Quantized) -> Tensor:
    plain = matrix.unpack()
    if isinstance(matrix, INT4):
        return rows_in_fp8(plain.dequantize())
    assert plain.scales is not None
    if isinstance(matrix, NVFP4):
        values = _rounded(NVFP4(plain.data, plain.scales).dequantize() / 6) * 6
    else:
        unit = (plain.scales.amax(-1, keepdim=True) - 127.0).exp2() / 64
        values = _rounded(MXFP4(plain.data, plain.scales).dequantize() / unit) * unit
    return values * plain.global_scale


class WideLinear(torch.nn.Module):
    """A product in fp32, since PyTorch's fp16 ones are slow on most CPUs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, fp8_rows: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = weight.float(), None if bias is None else bias.float()
        self.fp8_rows = fp8_rows

    def forward(self, x: Tensor) -> Tensor:
        rows = rows_in_fp8(x) if self.fp8_rows else x.float()
        return torch.nn.functional.linear(rows, self.weight, self.bias).to(x.dtype)


def replace_linears(model: Any, format: Any = None, fp8: bool = False) -> None:
    """Quantises all but the output head, which shares its weight with the embedding."""
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        layer: torch.nn.Module = module
        if isinstance(module, torch.nn.Linear) and (module is head or not format):
            layer = WideLinear(module.weight, module.bias)
        elif format and isinstance(module, torch.nn.Linear | transformers.Conv1D):
            layer = linear = QuantizedLinear.from_dense(module, format)
            if fp8:
                layer = WideLinear(weights_in_fp8(linear.matrix), linear.bias, fp8_rows=True)
        if layer is not module:
            model.set_submodule(name, layer)
    fuse_mlps(model)


def forms(name: str) -> Iterator[tuple[str, Any]]:
    def load(dtype: torch.dtype, attention: str, *quantized: Any) -> Any:
        options = {"dtype": dtype, "attn_implementation": attention}
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        replace_linears(model.requires_grad_(False), *quantized)
        return model

    yield "fp32, eager attention", load(torch.float32, "eager")
    yield "fp16, Tilefish attention", load(torch.float16, "tilefish")
    for format in FORMATS:
        for precision, fp8 in (("exact", False), ("emulated FP8", True)):
            yield f"{format.upper()}, {precision}", load(torch.float16, "tilefish", format, fp8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="a UTF-8 file to score instead")
    add("--windows", type=int, default=8, help="how many windows to score (default: 8)")
    add("--length", type=int, default=512, help="the tokens in a window (default: 512)")
    add("--output", type=Path, default=Path(__file__).parent / "results/perplexity", metavar="DIR")
    arguments = parser.parse_args()
    count, length = arguments.windows, arguments.length
    if count < 1 or length < 2:
        sys.exit(f"--windows is {count} and --length {length}; expected at least 1 and 2")

    text, source = read_text(arguments.text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < count * length:
        sys.exit(f"the text has {len(ids)} tokens; expected at least {count * length}")
    windows = ids.unfold(0, length, len(ids) // count)[:count]
    results = {}
    for form, model in forms(arguments.model):
        results[form] = [round(loss, 5) for loss in losses(model, windows)]
        print(f"{form:<34}{math.exp(mean(results[form])):8.2f}", flush=True)

    record = {
        "format": FORMAT,
        "model": arguments.model,
        "text": source,
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "windows": count,
        "length": length,
        "versions": {m.__name__: m.__version__ for m in (tilefish, torch, transformers)},
        "perplexity": {form: round(math.exp(mean(own)), 2) for form, own in results.items()},
        "losses": results,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{Path(arguments.model).name.lower()}.json"
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(path)


if __name__ == "__main__":
    main()
