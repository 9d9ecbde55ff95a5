"""One engine, in a process of its own."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from . import models

# What each choice of kernels sets TILEFISH_VLLM and TILEFISH_VLLM_PRECISION to.
KERNELS = {
    "stock": ("", ""),
    "marlin": ("", ""),
    "attention": ("attention", "exact"),
    "tilefish": ("all", "exact"),
    "tilefish8": ("all", "fp8"),
}
# No usage statistics, and every socket on loopback.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip
# Where compiled code is kept between runs.
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HUMMING_CACHE_DIR")


def engine_options(kernels: str, arguments: argparse.Namespace) -> dict[str, Any]:
    is_fp8 = arguments.options.get("kv_cache_dtype", "").startswith("fp8")
    options: dict[str, Any] = {
        "load_format": "seeded", "skip_tokenizer_init": True, "dtype": "bfloat16",
        "max_model_len": 32768, "enable_prefix_caching": False, "kernel_config": {},
        "kv_cache_memory_bytes": models.cache_bytes(arguments.model, 1 if is_fp8 else 2),
        "gpu_memory_utilization": 0.05,
    }  # fmt: skip
    if not arguments.defaults:
        graphs = {"cudagraph_capture_sizes": [1, 4, 8, 16, 32, 64]}
        options |= {
            "max_num_seqs": 64, "max_num_batched_tokens": 8192, "block_size": 16,
            "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **graphs},
        }  # fmt: skip
    if kernels == "marlin":
        options["kernel_config"] |= {"linear_backend": "marlin", "moe_backend": "marlin"}
    return options | dict(arguments.options)


class Engine:
    def __init__(self, name: str, arguments: argparse.Namespace, folder: Path) -> None:
        began = time.perf_counter()
        weights, kernels = name.split("-")
        parts, precision = KERNELS[kernels]
        os.environ |= _PRIVATE | {"TILEFISH_VLLM": parts, "TILEFISH_VLLM_PRECISION": precision}
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        if arguments.cold:
            os.environ |= {cache: str(folder / cache) for cache in _CACHES}
        import torch
        import vllm
        from vllm.model_executor.model_loader import dummy_loader, register_model_loader

        import tilefish.vllm

        tilefish.vllm.register()  # a build folder has no entry point
        loading = {"load_weights": lambda _, model, __: models.seed_weights(model)}
        register_model_loader("seeded")(type("Seeded", (dummy_loader.DummyModelLoader,), loading))
        if not arguments.defaults:
            # By default Llama runs through transformers' code, which is slow without the compiler.
            from vllm.model_executor.models.llama import LlamaForCausalLM

            vllm.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
        (folder / "config.json").write_text(json.dumps(models.config(arguments.model, weights)))
        options, cases = engine_options(kernels, arguments), models.cases(arguments.model)
        self.cases = {case: cases[case] for case in arguments.cases}
        self.longest = max(max(lengths) for lengths, _ in cases.values())
        self.result: dict[str, Any] = {"options": json.loads(json.dumps(options))}
        self.llm = vllm.LLM(str(folder), **options)
        self.generate([5], 1)
        if arguments.cold:
            self.result["first_token_s"] = round(time.perf_counter() - began, 1)
        self.result |= {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "versions": {x.__name__: str(x.__version__) for x in (tilefish, torch, vllm)},
            "kernels": self.llm.apply_model(_kernels)[0],
        }

    def generate(self, lengths: list[int], new: int, **sampling: Any) -> tuple[float, list[Any]]:
        import torch
        from vllm import SamplingParams

        generator = torch.Generator().manual_seed(1)
        drawn = (torch.randint(2000, (n,), generator=generator).tolist() for n in lengths)
        prompts = [{"prompt_token_ids": tokens} for tokens in drawn]
        sampling |= {"temperature": 0, "max_tokens": new, "ignore_eos": True, "detokenize": False}
        began = time.perf_counter()
        done = self.llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        return time.perf_counter() - began, [request.outputs[0] for request in done]

    def warm_up(self) -> None:
        """Also keeps answers to compare. Six requests leave a graph of eight partly empty."""
        lengths = [n for n in (5, 17, 100, 300, 1000, 2049) if n <= self.longest]
        _, answers = self.generate(lengths, min(8, self.longest // 2), logprobs=5)
        self.result["answers"] = [
            [
                {"token": token, "logprobs": {t: round(x.logprob, 4) for t, x in step.items()}}
                for token, step in zip(answer.token_ids, answer.logprobs, strict=True)
            ]
            for answer in answers
        ]
        for lengths, _ in self.cases.values():
            self.generate(lengths, 3)

    def measure(self, rounds: int) -> None:
        self.result["cases"] = {}
        for case, (lengths, new) in self.cases.items():
            first, whole = (
                min(self.generate(lengths, tokens)[0] for _ in range(rounds))
                for tokens in (1, new + 1)
            )
            self.result["cases"][case] = {
                "prefill_tokens_per_s": round(sum(lengths) / first, 1),
                "decode_tokens_per_s": round(len(lengths) * new / (whole - first), 1),
                "whole_s": round(whole, 4),
            }


def _kernels(model: Any) -> list[str]:
    used = [getattr(m, name, None) for m in model.modules() for name in ("impl", "quant_method")]
    used += [getattr(method, "kernel", None) for method in used]
    return sorted({type(x).__name__ for x in used if x is not None})
