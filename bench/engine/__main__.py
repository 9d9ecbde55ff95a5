"""Times vLLM engines on a model with seeded random weights, and compares their answers.

The engines of one run start side by side, so all must fit the GPU at once: each takes its weights
and about 10 GB. They are timed one at a time, once all are warm. Speeds and log-probabilities are
set against the first engine's.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .models import MODELS, cases
from .worker import KERNELS, Engine

NAMES = [f"{weights}-{kernels}" for weights in ("bf16", "fp8", "nvfp4") for kernels in KERNELS]


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.engine", description=__doc__)
    add = parser.add_argument
    # fmt: off
    add("engines", nargs="+", choices=NAMES, metavar="WEIGHTS-KERNELS",
        help=f"bf16, fp8 or nvfp4, then one of {', '.join(KERNELS)}")
    add("--output", type=Path, required=True, help="a new JSON file")
    add("--model", choices=MODELS, default="llama-3-8b")
    add("--cases", nargs="+", metavar="CASE", help="1x128, 16x512, 64x256, chat (default: all)")
    add("--cold", action="store_true",
        help="start with no compiled code, and keep the time to the first token")
    add("--commit", default=os.environ.get("TILEFISH_COMMIT"),
        help="the commit to record (default: $TILEFISH_COMMIT)")
    add("--defaults", action="store_true",
        help="keep vLLM's own compiler, graphs, page size and batch limits")
    add("--options", type=json.loads, default={}, metavar="JSON",
        help='more arguments for vllm.LLM, such as {"kv_cache_dtype": "fp8"}')
    add("--rounds", type=int, default=2, choices=range(1, 100), metavar="N",
        help="runs of which the fastest counts (default: 2)")
    # fmt: on
    arguments = parser.parse_args(words)
    known = list(cases(arguments.model))
    arguments.cases = arguments.cases or known
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"unknown case {min(unknown)}; expected any of {', '.join(known)}")
    if len(set(arguments.engines)) < len(arguments.engines):
        parser.error("an engine is named twice")
    if arguments.output.exists() or not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output} must be a new file in a folder that exists")
    return arguments


def work(name: str, arguments: argparse.Namespace, folder: Path, parent: Connection) -> None:
    try:
        engine = Engine(name, arguments, folder)
        engine.warm_up()
        parent.send({})
        parent.recv()
        engine.measure(arguments.rounds)
        parent.send(engine.result)
    except Exception:
        parent.send({"error": traceback.format_exc()})
    os._exit(0)  # an engine's own shutdown would run into the next one's timing


def receive(child: Connection) -> dict[str, Any]:
    try:
        return dict(child.recv())
    except EOFError:
        return {"error": "The engine's process died."}


def run(arguments: argparse.Namespace, scratch: Path) -> dict[str, dict[str, Any]]:
    context, children = multiprocessing.get_context("fork"), {}
    for name in arguments.engines:
        (folder := scratch / name).mkdir()
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(name, arguments, folder, theirs), daemon=True)
        process.start()
        theirs.close()
        children[name] = process, ours
    results = {name: receive(pipe) for name, (_, pipe) in children.items()}
    for name, (process, pipe) in children.items():
        if "error" not in results[name]:
            pipe.send("go")
            results[name] = receive(pipe)
        process.join()
    return results


def largest_gap(ours: list[list[Any]], theirs: list[list[Any]]) -> float | None:
    """Over the tokens that both rank among the first, for as long as both have the same text."""
    gaps = []
    for answers in zip(ours, theirs, strict=True):
        for a, b in zip(*answers, strict=True):
            shared = a["logprobs"].keys() & b["logprobs"].keys()
            gaps += [abs(a["logprobs"][token] - b["logprobs"][token]) for token in shared]
            if a["token"] != b["token"]:
                break
    return max(gaps, default=None)


def report(results: dict[str, dict[str, Any]]) -> None:
    first_name, first = next(iter(results.items()))
    for name, result in results.items():
        if "error" in result:
            print(f"{name} failed:\n{result['error']}")
            continue
        print(f"{name}:", *result["kernels"])
        if "first_token_s" in result:
            print(f"  first token after {result['first_token_s']} s")
        compared = result is not first and "error" not in first
        if compared and name.split("-")[0] == first_name.split("-")[0]:
            gap = result["largest_gap"] = largest_gap(result["answers"], first["answers"])
            verdict = "have NO token in common with" if gap is None else f"are within {gap:.3f} of"
            print(f"  log-probabilities {verdict} {first_name}'s")
        for case, row in result["cases"].items():
            decode, whole = row["decode_tokens_per_s"], row["whole_s"]
            line = f"  {case}: decode {decode:.0f} tokens/s, whole {whole:.3f} s"
            if compared:
                base = first["cases"][case]
                speeds = decode / base["decode_tokens_per_s"], base["whole_s"] / whole
                line += f"; {speeds[0]:.2f}x and {speeds[1]:.2f}x of {first_name}"
            print(line)


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    with tempfile.TemporaryDirectory() as scratch:
        results = run(arguments, Path(scratch))
    report(results)
    record = {"format": 1, "model": arguments.model, "commit": arguments.commit}
    record |= {"defaults": arguments.defaults, "engines": results}
    with open(arguments.output, "x") as file:
        print(json.dumps(record), file=file)
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
