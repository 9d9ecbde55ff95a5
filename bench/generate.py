"""Times transformers' generate() with Tilefish against bf16 with SDPA, and keeps a record.

Weights are random. Each contender is a process: all build and compile at once, so their models must
fit the device together, and then they are timed in turn by the host's clock. A prefill is the time
to the first token, and a step is the median gap between later ones.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from render.generate import BASELINE, FORMAT
from torch import Tensor, nn

import tilefish.transformers

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {
        "model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128256, "hidden_size": 4096,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    },
    "Qwen3-30B-4-layers": {
        "model_type": "qwen3_moe", "num_hidden_layers": 4, "vocab_size": 151936,
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "tiny": {
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "vocab_size": 512, "hidden_size": 64,
        "moe_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 32, "num_experts": 4, "num_experts_per_tok": 4,
    },
}  # fmt: skip
CONTENDERS = {
    "bf16": BASELINE,
    "nvfp4": "NVFP4",
    "optimized": "NVFP4, optimised",
    "fp8": "NVFP4, optimised, FP8 precision",
}
MODES = {"plain": None, "static": "static"}  # with a static cache, transformers compiles the step
# A fault moves a deep random model's logits by 100%, 16-bit rounding by a few, and FP8 by 35%.
TOLERANCES = {"exact": 0.25, "fp8": 0.5}

_calls: dict[str, Callable[..., Any]] = {}  # of the contender that this process is


def build(name: str, contender: str, device: str) -> Any:
    """Fills and quantises one layer at a time, so that the 16-bit model never exists as a whole."""
    config = transformers.AutoConfig.for_model(
        **MODELS[name], max_position_embeddings=8192, pad_token_id=0, eos_token_id=None
    )
    attention = "sdpa" if contender == "bf16" else "tilefish"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )

    def fill(module: nn.Module, deviation: float = 0.02) -> None:
        for weight in module.to_empty(device=device).requires_grad_(False).parameters():
            weight.normal_(0, deviation) if weight.dim() > 1 else weight.fill_(1)

    torch.manual_seed(0)
    decoder = model.eval().model
    fill(decoder.embed_tokens, 1.0)  # large, so that tokens keep apart and choose different experts
    fill(decoder.norm)
    fill(model.lm_head)
    decoder.rotary_emb = type(decoder.rotary_emb)(config).to(device)
    for layer in decoder.layers:
        fill(layer)
        if contender == "bf16":
            continue
        tilefish.nn.convert_mlps(layer)
        for part in ("q_proj", "k_proj", "v_proj", "o_proj"):
            # As in published checkpoints, q, k and v share a global scale.
            dense = getattr(layer.self_attn, part)
            linear = tilefish.nn.QuantizedLinear.from_dense(dense, global_scale=2.0**-14)
            setattr(layer.self_attn, part, linear.eval())
    return model


def prompts(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """Left-padded, with lengths from the whole of `length` down to a half."""
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(3, model.config.vocab_size, (batch, length), generator=random)
    mask = (torch.arange(length) >= torch.linspace(0, length // 2, batch).long()[:, None]).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def warm_up(name: str, contender: str, arguments: argparse.Namespace) -> None:
    """An optimised model must give the logits that it gave before, in every mode."""
    torch.set_num_threads(1)
    model = build(name, contender, arguments.device)
    inputs = prompts(model, arguments.batch, arguments.prompt)
    generate = partial(model.generate, **inputs, do_sample=False, max_new_tokens=arguments.tokens)
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    before = generate(**wanted, max_new_tokens=2)
    if contender == "fp8":
        for module in model.modules():
            if hasattr(module, "precision"):
                module.precision = "fp8"
    if contender in ("optimized", "fp8"):
        assert len(tilefish.transformers.optimize(model)) == model.config.num_hidden_layers
    for mode in arguments.modes:
        _calls[mode] = partial(generate, cache_implementation=MODES[mode])
        forced = before.sequences[:, arguments.prompt :].tolist()

        def same_first_token(row: int, ids: Tensor, forced: Any = forced) -> list[int]:
            return [forced[row][min(len(ids) - arguments.prompt, 1)]]

        after = _calls[mode](**wanted, prefix_allowed_tokens_fn=same_first_token)
        for got, want in zip(after.logits, before.logits, strict=False):
            error = float((got - want).norm() / want.norm())
            if not error <= TOLERANCES["fp8" if contender == "fp8" else "exact"]:
                raise ValueError(f"the logits of the {mode} mode are off by {error:.0%}")
        _calls[mode]()
    if arguments.device == "cuda":
        torch.cuda.empty_cache()


class Clock:
    """A streamer that notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(mode: str) -> dict[str, float]:
    clocks = [Clock() for _ in range(3)]
    for clock in clocks:
        _calls[mode](streamer=clock)
    prefills = [clock.times[1] - clock.times[0] for clock in clocks]
    steps = [b - a for clock in clocks for a, b in pairwise(clock.times[2:])]
    return {
        "prefill_ms": round(statistics.median(prefills) * 1e3, 3),
        "step_ms": round(statistics.median(steps) * 1e3, 3),
    }


def rows_of(name: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    rows, context = [], multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {
            contender: stack.enter_context(ProcessPoolExecutor(1, context))
            for contender in dict.fromkeys(["bf16", *arguments.contenders])
        }
        ready = {x: pool.submit(warm_up, name, x, arguments) for x, pool in pools.items()}
        wait(ready.values())
        for contender, pool in pools.items():
            for mode in arguments.modes:
                row = {"model": name, "batch": arguments.batch, "prompt": arguments.prompt}
                row |= {"mode": mode, "contender": CONTENDERS[contender]}
                timed: Future[Any] = (
                    ready[contender] if ready[contender].exception() else pool.submit(measure, mode)
                )
                error = timed.exception()
                rows.append(row | ({"error": repr(error)} if error else timed.result()))
                print(*rows[-1].values(), sep="  ", flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS)[:2])
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--batch", type=int, default=1)
    add("--prompt", type=int, default=2048, help="tokens (default: 2048)")
    add("--tokens", type=int, default=24, help="new tokens (default: 24)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--output", type=Path, default=Path(__file__).parent / "results/generate", metavar="DIR")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.prompt) < 1 or arguments.tokens < 3:
        parser.error("--batch and --prompt must be at least 1, and --tokens at least 3")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; try --device cpu --models tiny")

    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    versions = {x.__name__: str(x.__version__) for x in (tilefish, torch, transformers)}
    arguments.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in arguments.models:
        rows = rows_of(name, arguments)
        failed |= any("error" in row for row in rows)
        stem = f"{device}-{name}-{arguments.batch}x{arguments.prompt}".lower().replace(" ", "-")
        record = {"format": FORMAT, "device": device, "versions": versions, "rows": rows}
        path = arguments.output / f"{stem}.json"
        path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        print(path)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
