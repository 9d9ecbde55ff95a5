"""Runs the stress tests and writes their verdict. docs/stress.md describes each part.

There are three stages, each a set of processes that share the device: the parts that need PyTorch,
the random cases, and the sanitizers. A stage may use what time the earlier ones left. A process
that runs out of time is killed; what it finished is counted, and its part is "incomplete".
"""

import argparse
import datetime
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
EAGER = ("repeats", "threads", "graphs", "chains", "scale", "huge", "crowded", "pairs", "green")
SANITIZERS = {
    # Without padding, an overrun may land in the next allocation. The library checks each driver
    # call itself.
    "memcheck": "--padding 1024 --report-api-errors no",
    "racecheck": "",
    "synccheck": "",
    # Reading an output back also copies the gaps between its rows, which nothing has written.
    "initcheck": "--check-api-memory-access no",
}
PARTS = (*EAGER, "random", *SANITIZERS)
# Each operator, and the one under which `tilefish info` lists its variants.
OPERATORS = {"attention": "attention", "gemm": "nvfp4", "moe": "nvfp4", "bsr": "bsr"}
CONVERSIONS = ("merge", "quantize", "dequantize", "repack", "norm", "append")
# Processes, and threads in each, for the random cases. Attention's reference is the slowest.
SHARDS = {"attention": (5, 4), "gemm": (3, 2), "moe": (3, 2), "bsr": (3, 2)}
# Processes for the Hopper variants' tiny cases. Those of experts run only on the library's choice.
SANITIZED_SHARDS = {"attention": 3, "gemm": 1, "moe": 0, "bsr": 1}
SANITIZER_EXIT = 9
BAD_STEP = (
    "--batch 150 --heads 2 --kv-heads 1 --seq-q 70 --seq-k 200 --causal --varlen q --decodes 0.9 "
    "--zero-rows --kv-lengths random --bad-indices "
)
FP8_EXPERTS = (
    "--hidden 544 --inner 96 --experts 4 --top-k 3 --format mxfp4 --prepacked 2 --precision fp8 "
)
FP8_VARIANT = "sm90_t256_r128_mxfp4_fp8"
# initcheck does not see stores by TMA, and in this case a later kernel loads what they wrote.
UNSEEN = {("initcheck", "moe-fp8-boxed")}
# What the tiny cases lack, with the variants to run it: thread blocks of an H100 that each take
# several tiles, and lengths, pages, lists, group ends and expert ids that are out of range.
ROUNDS = {
    "attention-dense": (
        "--batch 30 --heads 10 --seq-q 40 --seq-k 300 --dim 128 --data outliers",
        "sm90_d128_q128_k128_plain,splits=1;sm90_d128_q64_k64_general,splits=1",
    ),
    "attention-ragged": (
        "--batch 150 --heads 2 --seq-q 150 --seq-k 300 --dim 128 --causal --varlen q --decodes 0.9 "
        "--page 3 --kv-lengths random",
        "sm90_d128_q128_k128_general,queue=2,balance=2",
    ),
    "attention-listed": (
        "--batch 15 --heads 10 --seq-q 40 --seq-k 500 --dim 128 --key-block 128",
        "sm90_d128_q128_k128_general,splits=1,queue=2,balance=1",
    ),
    "attention-bad": (
        BAD_STEP + "--dim 128 --page 16 --key-block 128",
        "sm90_d128_q128_k128_general,queue=2,balance=2;sm90_d128_q64_k64_general,splits=2;"
        "sm80_d128_q64_k64_general,splits=3",
    ),
    "attention-bad-cache": (
        BAD_STEP + "--dim 128 --page 3 --kv-dtype e4m3",
        "sm90_d128_q128_k128_widening,queue=2,balance=2;sm80_d128_q64_k64_widening",
    ),
    "attention-bad-fp8": (
        BAD_STEP + "--dim 128 --page 16 --dtype e4m3",
        "sm90_d128_q128_k128_fp8,queue=2,balance=2",
    ),
    "attention-bad-mla": (
        BAD_STEP + "--dim 576 --latent --page 1",
        "sm90_d576_q64_k64_general,queue=2,balance=2",
    ),
    "attention-bad-light": (
        BAD_STEP + "--dim 128 --page 3 --kv-dtype e4m3 --dtype bf16",
        "sm90_d128_q16_k128_light,splits=2;sm90_d128_q16_k128_light,balance=2",
    ),
    "gemm-bad": (
        "--m 100 --groups 7 --ends bad --n 136 --k 512 --format int4 --prepacked 2",
        "sm90_t96_r256_int4,splits=2;sm90_t96_r256_int4,queue=2;sm90_t8_narrow_int4;"
        "sm80_t16_r64_int4",
    ),
    "gemm-grouped": (
        "--group-rows 200,70,100,250,10,130,180,60 --n 4608 --k 256 --prepacked 2 --precision fp8",
        "sm90_t256_r128_nvfp4,splits=1,queue=1;sm90_t256_r128_nvfp4_fp8,queue=2",
    ),
    "moe-sorted": (
        "--tokens 600 --hidden 1024 --inner 128 --experts 20 --prepacked 2 --bad-ids",
        "sm90_t256_r128_nvfp4,queue=2",
    ),
    "moe-fp8-few": (FP8_EXPERTS + "--tokens 5", FP8_VARIANT),
    "moe-fp8-boxed": (FP8_EXPERTS + "--tokens 400", FP8_VARIANT),
    "bsr-random": (
        "--m 4608 --n 2048 --k 512 --block 128 --sparsity 0.5 --pattern random",
        "sm90_h128_n256,cluster=2;sm90_h128_n256,queue=2;sm90_h64x4_n128,cluster=2",
    ),
}

# A row of `tilefish check`: operator, variant, random, edge, large, error, seconds, result.
ROW = re.compile(r"^(\w+) +(\S+) +(\d+) +(\d+) +\d+ +\S+ +\S+ +(ok|FAILED)$", re.M)
SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) (?!.*not printed)", re.M)


@dataclass
class Job:
    part: str
    name: str
    command: list
    environment: dict = field(default_factory=dict)
    code: int | None = None  # stays None if it ran out of time
    output: str = ""
    seconds: float = 0


def run_stage(jobs, logs, deadline):
    started, running = time.monotonic(), []
    try:
        for job in jobs:
            path = logs / f"{job.part}-{job.name}.log"
            settings = [f"{name}={value}" for name, value in job.environment.items()]
            path.write_text(f"$ {shlex.join([*settings, *job.command])}\n")
            with path.open("a") as log:
                process = subprocess.Popen(
                    job.command, env=os.environ | job.environment, stdout=log, stderr=log,
                    start_new_session=True,
                )  # fmt: skip
            running.append((job, process, path))
        while time.monotonic() < deadline and any(job.code is None for job in jobs):
            time.sleep(0.05)
            for job, process, _ in running:
                if job.code is None:
                    job.code, job.seconds = process.poll(), time.monotonic() - started
    finally:
        for _, process, _ in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # a sanitizer has children
    for job, _, path in running:
        job.output = path.read_text(errors="replace")


def check_job(options, part, name, flags, threads=1, prefix=(), **environment):
    command = [*prefix, options.tilefish, "check", *flags, "--device", options.device]
    environment |= {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    return Job(part, name, [*command, "--seed", str(options.seed)], environment)


def random_jobs(options, variants):
    def job(name, operator, names, cases, threads):
        flags = [operator, "--variant", ";".join(names), "--cases", str(cases)]
        flags += ["--large", "0", "--no-edges", "--timeout", "20"]
        return check_job(options, "random", name, flags, threads)

    for operator in OPERATORS:
        names = ["auto", *variants[operator]]
        each = math.ceil(options.cases / len(names))
        shards, threads = SHARDS[operator]
        for shard in range(min(shards, len(names))):
            yield job(f"{operator}-{shard}", operator, names[shard::shards], each, threads)
    for operator in CONVERSIONS:
        yield job(operator, operator, ["auto"], math.ceil(options.cases / 10), 1)


def sanitizer_jobs(options, tool, variants):
    prefix = [options.sanitizer, "--tool", tool, *SANITIZERS[tool].split()]
    prefix += ["--error-exitcode", str(SANITIZER_EXIT), "--print-limit", "300"]
    prefix += ["--show-backtrace", "device", "--launch-timeout", "60"]

    def job(name, *flags, **environment):
        flags = [*flags, "--tiny", "--verbose", "--timeout", "0"]
        return check_job(options, tool, name, flags, prefix=prefix, **environment)

    for operator in OPERATORS:
        if hopper := [name for name in variants[operator] if name.startswith("sm90")]:
            shards = SANITIZED_SHARDS[operator]
            for i in range(shards):
                yield job(f"{operator}-{i}", operator, "--variant", ";".join(hopper[i::shards]))
            for name, (case, names) in ROUNDS.items():
                if name.startswith(operator) and (tool, name) not in UNSEEN:
                    yield job(name, operator, *case.split(), "--variant", names)
    yield job("auto", "--variant", "auto")
    for operator in OPERATORS:
        yield job(f"portable-{operator}", operator, "--variant", "all", TILEFISH_ARCH="sm80")


def eager_job(options, parts):
    paths = [options.package, HERE.parent / "python", os.environ.get("PYTHONPATH")]
    command = [sys.executable, "-u", str(HERE / "eager.py"), options.device, str(options.seed)]
    command.append(str(options.repeats if options.device == "cuda" else 2))
    environment = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    return Job("eager", "all", [*command, *parts], environment)


def eager_verdicts(job, parts):
    lines = (line for line in job.output.splitlines() if line.startswith('{"part"'))
    found = {verdict.pop("part"): verdict for verdict in map(json.loads, lines)}
    missing = {"result": "incomplete" if job.code is None else "failed", "counts": {}}
    return {part: found.get(part, missing | {"notes": [ending(job)]}) for part in parts}


def ending(job):
    how = "ran out of time" if job.code is None else f"ended with code {job.code}"
    return f"{job.part}-{job.name} {how}"


def sanitizer_version(options):
    """Its false reports differ from one version to the next."""
    text = subprocess.run([options.sanitizer, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"^Version (\S+)", text, re.M)
    return found[1] if found else "unknown"


def check_verdict(part, jobs):
    rows = [row for job in jobs for row in ROW.findall(job.output)]
    notes = [ending(job) for job in jobs if job.code != 0]
    failed = any(job.code for job in jobs) or any(row[-1] != "ok" for row in rows)
    named = {
        (OPERATORS[op], name.split(",")[0]) for op, name, *_ in rows if name not in ("auto", "-")
    }
    counts = {"variants": len(named)}
    for operator, _, random, tiny, _ in rows:
        key = f"{operator} cases" if part == "random" else "cases"
        counts[key] = counts.get(key, 0) + int(random) + int(tiny)
    if part in SANITIZERS:
        counts["reports"] = sum(int(n) for job in jobs for n in SUMMARY.findall(job.output))
        silent = [job for job in jobs if job.code == 0 and not SUMMARY.search(job.output)]
        notes += [f"{part}-{job.name} has no summary from the sanitizer" for job in silent]
        failed = failed or counts["reports"] or silent
    result = "failed" if failed else "incomplete" if notes else "passed"
    seconds = round(max(job.seconds for job in jobs), 1)
    return {"result": result, "counts": counts, "seconds": seconds, "notes": notes}


def run_parts(options, variants):
    """Yields the verdicts of each stage."""
    started = time.monotonic()
    eager = [part for part in EAGER if part in options.parts]
    tools = [part for part in SANITIZERS if part in options.parts]
    if tools and (options.device == "cpu" or not shutil.which(options.sanitizer)):
        skipped = {"result": "skipped", "counts": {}, "notes": ["needs a GPU and the sanitizer"]}
        yield dict.fromkeys(tools, skipped)
        tools = []
    stages = [
        [eager_job(options, eager)] if eager else [],
        list(random_jobs(options, variants)) if "random" in options.parts else [],
        [job for tool in tools for job in sanitizer_jobs(options, tool, variants)],
    ]
    stages = [jobs for jobs in stages if jobs]
    for index, jobs in enumerate(stages):
        # The first stages get more than their share, since they seldom use it.
        share = ((index + 1) / len(stages)) ** 0.85
        run_stage(jobs, options.logs, started + options.seconds * share)
        if jobs[0].part == "eager":
            yield eager_verdicts(jobs[0], eager)
        else:
            tool = {"sanitizer": sanitizer_version(options)} if jobs[0].part in tools else {}
            yield {
                part: check_verdict(part, [job for job in jobs if job.part == part]) | tool
                for part in dict.fromkeys(job.part for job in jobs)
            }


def describe(options):
    """The device's name, and the variants that it runs for each operator."""
    command = [options.tilefish, "info", "--json"]
    info = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if options.device == "cuda" and len(info["devices"]) < 2:
        sys.exit(f"no GPU: {info['no_gpu_reason']}")
    named = {each.split(",")[0] for _, names in ROUNDS.values() for each in names.split(";")}
    gone = named - {v["name"] for v in info["variants"]}
    if gone and set(options.parts) & set(SANITIZERS):
        sys.exit(f"ROUNDS names {min(gone)}, which the library does not have")
    usable = [v for v in info["variants"] if v["available"] and v["backend"] == options.device]
    variants = {
        operator: [v["name"] for v in usable if v["operator"] == listed]
        for operator, listed in OPERATORS.items()
    }
    return info["devices"][options.device == "cuda"]["name"], variants


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/stress/run.sh", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--commit", required=True, help="the commit that the binaries were built from")
    add("--tilefish", default="build/tilefish", help="the command (default: %(default)s)")
    add("--package", default="build/python", help="the package's parent (default: %(default)s)")
    add("--sanitizer", default="compute-sanitizer", help="(default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a small rehearsal")
    add("--results", type=Path, default="bench/results", help="(default: %(default)s)")
    add("--logs", type=Path, default="build/stress", help="(default: %(default)s)")
    add("--seconds", type=float, default=480, help="for the whole run (default: %(default)s)")
    add("--cases", type=int, default=10_000, help="random cases per operator (default: 10000)")
    add("--repeats", type=int, default=1000, help="of each call on a GPU (default: %(default)s)")
    add("--seed", type=int, default=1, help="of all cases and data (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; expected any of {', '.join(PARTS)}")
    if not shutil.which(options.tilefish):
        parser.error(f"--tilefish is {options.tilefish}; expected a program")
    if options.repeats < 1:
        parser.error(f"--repeats is {options.repeats}; expected 1 or more")
    options.parts = options.parts or PARTS
    return options


def main():
    options = parse_options()
    device, variants = describe(options)
    for folder in options.results, options.logs:
        folder.mkdir(parents=True, exist_ok=True)
    stem = "cpu" if options.device == "cpu" else re.sub("[^a-z0-9]+", "-", device.lower())
    path = options.results / f"{stem.strip('-')}-stress.json"
    parts = json.loads(path.read_text())["parts"] if path.exists() else {}
    origin = {"commit": options.commit, "date": str(datetime.date.today()), "seed": options.seed}
    for verdicts in run_parts(options, variants):
        for part, verdict in verdicts.items():
            parts[part] = verdict | origin
            counts = ", ".join(f"{count} {name}" for name, count in verdict["counts"].items())
            print(f"{part:10} {verdict['result']:10} {counts}", *verdict["notes"], sep="\n    ")
        sys.stdout.flush()
        ordered = {part: parts[part] for part in PARTS if part in parts}
        path.write_text(json.dumps({"device": device, "parts": ordered}, indent=1) + "\n")
    print(f"The verdict is in {path}, and the logs are in {options.logs}.")
    return any(parts[part]["result"] in ("failed", "incomplete") for part in options.parts)


if __name__ == "__main__":
    sys.exit(main())
