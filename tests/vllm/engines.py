"""Runs a real engine in a fork of this process, which has paid for the imports once."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch
import transformers
import vllm.model_executor.models.transformers
import vllm.v1.engine.core
from small_models import VOCABULARY
from vllm import LLM, EngineArgs, SamplingParams
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models import registry

# A step holds 48 tokens, so long prompts come in chunks, beside other requests' decodes.
SMALL = {
    "dtype": "float16", "skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 256,
    "block_size": 16, "max_num_batched_tokens": 48, "max_num_seqs": 4,
    "kv_cache_memory_bytes": 16 << 20, "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False}, "max_logprobs": VOCABULARY,
}  # fmt: skip
ON_GPU = os.environ["TILEFISH_TEST_DEVICE"] == "cuda"
if ON_GPU:  # Every step is a graph, mixed ones too, and most are padded.
    GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 16, 48]}
    SMALL |= {"enforce_eager": False, "compilation_config": GRAPHS, "gpu_memory_utilization": 0.02}
    SMALL["kernel_config"]["enable_flashinfer_autotune"] = False
else:  # This import replaces parts of torch.cuda.
    import vllm.v1.worker.cpu_worker  # noqa: F401
NEW_TOKENS = 4
FP16, BF16 = 0.02, 0.1  # the largest gap allowed


def _call(work, variables, args):
    os.environ.update(variables)
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import all again
    # Even an eager engine compiles some helpers, which takes a C++ compiler and most of a minute.
    torch._dynamo.config.disable = True
    return work(*args)


def forked(work, *args, **variables):
    """work(*args), with these environment variables and vLLM's global state untouched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_call, work, variables, args).result()


def start(folder, **options):
    options = SMALL | options
    torch._dynamo.config.disable = not options["compilation_config"].get("mode")
    if not ON_GPU:  # This pass rewrites vLLM's CUDA operators, and fails where they do not exist.
        FixFunctionalizationPass.__call__ = lambda self, graph: None
    return LLM(str(folder), **options)


@contextmanager
def configured(folder, **options):
    """What an engine sets up before it makes layers."""
    config = EngineArgs(str(folder), **SMALL | options).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        yield config


def logged(text):
    """The plug-in's lines in an engine's output."""
    return re.findall(r"\] Tilefish [\d.]+, (.*)", text)


def prompts(lengths=(3, 40, 70)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def generate(llm, prompts, new_tokens=NEW_TOKENS, logprobs=VOCABULARY):
    """Each prompt's tokens, the new ones, their log-probabilities, and the cached count."""
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, logprobs=logprobs, ignore_eos=True, detokenize=False
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return [
        (
            done.prompt_token_ids,
            list(done.outputs[0].token_ids),
            [{token: x.logprob for token, x in step.items()} for step in done.outputs[0].logprobs],
            done.num_cached_tokens,
        )
        for done in llm.generate(requests, sampling, use_tqdm=False)
    ]


def largest_gap(twin, results):
    """Between any log-probability that the engine gave and transformers' in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        twin, dtype=torch.float32, attn_implementation="eager"
    )
    return gap_to(model, results)


@torch.no_grad()
def gap_to(model, results):
    gaps = []
    for prompt, new, steps, _ in results:
        logits = model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
        for expected, step in zip(logits.float().log_softmax(-1), steps, strict=True):
            gaps.append(expected[list(step)] - torch.tensor(list(step.values())))
    gap = torch.cat(gaps).abs().max().item()
    print(f"The largest gap is {gap:.4f}")
    return gap
