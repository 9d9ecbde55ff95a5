"""Measures what NVFP4 weights do to a real model's perplexity, on the CPU.

The default text is the documentation topics that ship with Python, in `pydoc_data`. Windows are
spread evenly over it, and every form of the model scores the same ones.
"""

import argparse
import hashlib
import json
import math
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tilefish.transformers
from tilefish.nn import NVFP4Linear, convert_mlps


def read_text(path: Path | None) -> tuple[str, str]:
    """The text, and what it is."""
    if path:
        return path.read_text(encoding="utf-8"), path.name
    from pydoc_data.topics import topics

    text = "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    return text, f"pydoc_data.topics of Python {platform.python_version()}"


def perplexity(model: Any, windows: Tensor) -> float:
    with torch.inference_mode():
        losses = [float(model(ids, labels=ids, use_cache=False).loss) for ids in windows[:, None]]
    return math.exp(sum(losses) / len(losses))


def quantize_remaining_linears(model: Any) -> None:
    """All but the output head, which shares its weight with the embedding."""
    for name, module in list(model.named_modules()):
        is_linear = isinstance(module, torch.nn.Linear | transformers.Conv1D)
        if is_linear and module is not model.get_output_embeddings():
            model.set_submodule(name, NVFP4Linear.from_dense(module))


def forms(name: str) -> Iterator[tuple[str, Any]]:
    """The model after each further change."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    yield "fp32, eager attention", load(name, dtype=torch.float32, attn_implementation="eager")
    model = load(name, dtype=torch.float16, attn_implementation="tilefish")
    yield "fp16, Tilefish attention", model
    convert_mlps(model)
    yield "and NVFP4 MLPs", model
    quantize_remaining_linears(model)
    yield "and NVFP4 attention projections", model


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
        results[form] = round(perplexity(model, windows), 2)
        print(f"{form:<34}{results[form]:8.2f}", flush=True)

    record = {
        "model": arguments.model,
        "text": source,
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "windows": count,
        "length": length,
        "versions": {m.__name__: m.__version__ for m in (tilefish, torch, transformers)},
        "perplexity": results,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{Path(arguments.model).name.lower()}.json"
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(path)


if __name__ == "__main__":
    main()
