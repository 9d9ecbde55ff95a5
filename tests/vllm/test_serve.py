"""`vllm serve` in a spawned engine, under concurrent streaming requests."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import aiohttp
import pytest
import small_models
from engines import ON_GPU, SMALL, forked, largest_gap, logged
from huggingface_hub import snapshot_download
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "The capital of France is",
    "A tilefish lives in a burrow on the sea floor, at the edge of the continental shelf. " * 2,
    "def fibonacci(n):",
)
ARGUMENTS = [
    "--dtype=float16", "--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=48",
    f"--kv-cache-memory-bytes={64 << 20}", "--block-size=16", "--return-tokens-as-token-ids",
    f"--kernel-config={json.dumps(SMALL['kernel_config'])}", "--served-model-name=model",
    f"--compilation-config={json.dumps(SMALL['compilation_config'])}",
    "--gpu-memory-utilization=0.02" if ON_GPU else "--enforce-eager",
]  # fmt: skip


def downloaded(_):
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    return folder, folder, "took 30 attention layers;"


def tiny(folder):
    """In NVFP4, with a token for each byte."""
    served, twin = small_models.write(folder, "llama", "modelopt")
    alphabet = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    ByteLevelBPETokenizer(alphabet, []).save(path := str(folder / "bytes.json"))
    PreTrainedTokenizerFast(tokenizer_file=path).save_pretrained(served)
    return served, twin, "took 2 attention layers, 2 gated linear layers"


@pytest.fixture(params=[downloaded, tiny] if ON_GPU else [downloaded])
def model(request, tmp_path):
    """The checkpoint, its twin for transformers, and what the plug-in should report."""
    return request.param(tmp_path)


@pytest.fixture
def server(model, tmp_path):
    """The server's Unix socket, and its log."""
    socket, log = tmp_path / "socket", tmp_path / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model[0], *ARGUMENTS]
    variables = {"TILEFISH_VLLM": "all", "HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*command, f"--uds={socket}"], env=os.environ | variables, stdout=output,
            stderr=output, start_new_session=True,
        )  # fmt: skip
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield socket, log
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def stream(session, prompt, tokens, leave_after=None):
    request = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    request |= {"stream": True, "logprobs": 5, "ignore_eos": True}
    new, steps = [], []
    async with session.post("/v1/completions", json=request) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                found = json.loads(line[6:])["choices"][0]["logprobs"]
                new += [int(token.removeprefix("token_id:")) for token in found["tokens"]]
                for step in found["top_logprobs"]:
                    steps.append({int(t.removeprefix("token_id:")): x for t, x in step.items()})
            if leave_after and len(new) >= leave_after:
                response.close()
                break
    return prompt, new, steps, None


async def clients(socket, prompts):
    connector, patience = aiohttp.UnixConnector(str(socket)), aiohttp.ClientTimeout(900)
    async with aiohttp.ClientSession(
        "http://localhost", connector=connector, timeout=patience
    ) as session:
        results = await asyncio.gather(
            stream(session, prompts[0], 400, leave_after=2),
            *(stream(session, prompt, 8) for prompt in prompts),
        )
        results.append(await stream(session, prompts[0], 4))  # over the pages just freed
        async with session.get("/metrics") as response:
            return results, await response.text()


def test_concurrent_streams_and_a_cancelled_one(model, server):
    (served, twin, report), (socket, log) = model, server
    prompts = AutoTokenizer.from_pretrained(served)(list(TEXTS)).input_ids
    results, metrics = asyncio.run(clients(socket, prompts))
    assert [len(new) for _, new, *_ in results[1:]] == [8, 8, 8, 4]
    (running,) = (x for x in metrics.splitlines() if x.startswith("vllm:num_requests_running"))
    assert running.endswith(" 0.0"), "the cancelled request still runs"
    assert forked(largest_gap, twin, results) < 0.08
    (line,) = logged(log.read_text())
    assert report in line
    assert "EngineCore" in log.read_text()
