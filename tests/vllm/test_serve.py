"""`vllm serve` with a real model, in a spawned engine, under concurrent streaming requests."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import aiohttp
import pytest
from engines import forked, largest_gap, logged
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "The capital of France is",
    "A tilefish lives in a burrow on the sea floor, at the edge of the continental shelf. " * 2,
    "def fibonacci(n):",
)
ARGUMENTS = [
    "--dtype=float16", "--enforce-eager", "--max-model-len=512", "--max-num-seqs=4",
    "--max-num-batched-tokens=32", f"--kv-cache-memory-bytes={64 << 20}", "--block-size=16",
    '--compilation-config={"custom_ops": ["none"]}', '--kernel-config={"enable_jit_warmup": false}',
    "--return-tokens-as-token-ids", "--served-model-name=model",
]  # fmt: skip


@pytest.fixture
def model():
    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture
def server(model, tmp_path):
    """The server's Unix socket, and its log."""
    socket, log = tmp_path / "socket", tmp_path / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *ARGUMENTS]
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
    socket, log = server
    prompts = AutoTokenizer.from_pretrained(model)(list(TEXTS)).input_ids
    results, metrics = asyncio.run(clients(socket, prompts))
    assert [len(new) for _, new, *_ in results[1:]] == [8, 8, 8, 4]
    (running,) = (x for x in metrics.splitlines() if x.startswith("vllm:num_requests_running"))
    assert running.endswith(" 0.0"), "the cancelled request still runs"
    assert forked(largest_gap, model, results) < 0.08
    (line,) = logged(log.read_text())
    assert "took 30 attention layers;" in line
    assert "EngineCore" in log.read_text()
