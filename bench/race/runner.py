"""Runs the suites, saving and printing each row as it comes.

A fault such as a bad address leaves the process's GPU context unusable, and a hung kernel never
returns. Either is recorded, and the run goes on from the next shape in a fresh process.
"""

import faulthandler
import os
import re
import sys
import threading
import time
import warnings
import zlib
from argparse import Namespace
from typing import NoReturn

import torch

from . import accuracy, attention, bsr, cpu, eager, end_to_end, machine, nvfp4, portable, record
from .contest import Job, Options, reason, variant_log
from .record import OURS, Record, Row
from .timing import device_works

JOBS = {
    "attention-small": attention.small_jobs,
    "attention-sweep": attention.sweep_jobs,
    "attention-decode": attention.decode_jobs,
    "attention-varlen": attention.varlen_jobs,
    "nvfp4-dual": nvfp4.dual_jobs,
    "nvfp4-small": nvfp4.small_jobs,
    "nvfp4-grouped": nvfp4.grouped_jobs,
    "nvfp4-sweep": nvfp4.sweep_jobs,
    "nvfp4-plain": nvfp4.plain_jobs,
    "bsr": bsr.dense_jobs,
    "bsr-sweep": bsr.sweep_jobs,
    "bsr-peers": bsr.peer_jobs,
    "end-to-end": end_to_end.jobs,
    "eager": eager.jobs,
    "portable": portable.jobs,
    "accuracy": accuracy.jobs,
    "cpu": cpu.jobs,
}
CACHED_BYTES = 24 * 2**30


def _line(row: Row) -> str:
    parts = [f"{row['us'][OURS]:9.1f} us"] if OURS in row.get("us", {}) else []
    parts += [record.goal_text(goal) for goal in row.get("goals", [])]
    if "accurate" in row:
        parts.append(f"{row['passed']} of {row['of']} {row['unit']} pass, worst {row['worst']}")
    parts += [f"[{row['variant']}]"] if "variant" in row else []
    parts += [f"{name} FAILED: {why}" for name, why in row.get("failed", {}).items()]
    return f"  {record.title(row):<62} {'  '.join(parts)}"


class Runner:
    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._open: dict[str, tuple[Record, Options]] = {}
        self._wrong = bool(arguments.resume)

    def _session(self, suite: str) -> tuple[Record, Options]:
        """The record and options of the suite's back end, which its first use sets up."""
        backend = "cpu" if suite == "cpu" else "cuda"
        if backend not in self._open:
            device = torch.device(backend)
            if backend == "cuda":
                torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
            options = Options(device, self._arguments.rounds, self._arguments.thorough)
            self._open[backend] = self._continued(device), options
        return self._open[backend]

    def _continued(self, device: torch.device) -> Record:
        """A new record, or the one in the output folder if it is of the same device and commit."""
        arguments = self._arguments
        current = machine.new_record(device, arguments.commit)
        if portable.in_use(device):
            current["device"] += ", portable kernels"
        path = record.path_of(current, arguments.output)
        print(f"{current['device']}, commit {current['commit']}: {path}")
        current = record.continued(current, arguments.output, arguments.replace)
        if arguments.tilefish and not (arguments.resume and current["check"]):
            current["check"] = machine.check_verdict(arguments.tilefish, device.type)
            self._wrong |= current["check"]["verdict"] != "passed"
            print(f"check: {current['check']}")
        return current

    def _keep(self, suite: str, job: Job, rows: list[Row]) -> None:
        rows = [{"suite": suite, "shape": job.shape} | row for row in rows]
        current = self._session(suite)[0]
        record.add_rows(current, rows)
        record.save(current, self._arguments.output)
        self._wrong |= any(map(record.is_wrong, rows))
        print("\n".join(map(_line, rows)), flush=True)

    def _restart(self, done: int) -> NoReturn:
        restarts = self._arguments.restarts
        if restarts <= 0:
            print("the device is unusable and no restarts are left: stopping", flush=True)
            os._exit(1)
        print("the device is unusable: going on in a fresh process", flush=True)
        again = [*sys.argv, f"--resume={done}", f"--restarts={restarts - 1}"]
        os.execv(sys.executable, [sys.executable, *again, f"--commit={self._arguments.commit}"])

    def _run_job(self, suite: str, job: Job, done: int) -> None:
        options, patience, stderr = self._session(suite)[1], self._arguments.timeout, os.dup(2)

        def give_up() -> None:
            os.dup2(stderr, 2)  # variant_log() has redirected it
            self._keep(suite, job, [{"failed": {OURS: f"the shape took over {patience:g} s"}}])
            self._restart(done)

        watchdog = threading.Timer(patience, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            torch.manual_seed(zlib.crc32(job.shape.encode()))
            with variant_log():
                rows = job.run(options)
        except Exception as error:
            rows = [{"failed": {OURS: reason(error)}}]
        usable = device_works(options.device)
        watchdog.cancel()
        os.close(stderr)
        self._keep(suite, job, rows)
        if not usable:
            self._restart(done)
        if options.device.type == "cuda" and torch.cuda.memory_reserved() > CACHED_BYTES:
            torch.cuda.empty_cache()  # finished graphs' pools are not reused until then

    def run(self, jobs: list[tuple[str, Job]]) -> int:
        start, previous = time.monotonic(), None
        for index, (suite, job) in list(enumerate(jobs))[self._arguments.resume :]:
            self._session(suite)
            if suite != previous:
                print(f"{suite} (at {time.monotonic() - start:.0f} s)", flush=True)
            previous = suite
            self._run_job(suite, job, index + 1)
        for current, _ in self._open.values():
            for group in record.summarize(current["rows"]):
                print(f"{group['name']}, geometric mean: {record.goal_text(group)}")
        print(f"done in {time.monotonic() - start:.0f} s")
        return int(self._wrong)


def _default_suites() -> list[str]:
    if not torch.cuda.is_available():
        return ["cpu"]
    if portable.in_use(torch.device("cuda")):
        return ["portable"]
    return [suite for suite in JOBS if suite not in ("cpu", "portable")]


def run(arguments: Namespace) -> int:
    """Returns 1 if Tilefish failed or was wrong anywhere. A missed bar is only recorded."""
    faulthandler.enable(os.dup(2))  # a crash must be seen while variant_log() holds stderr
    warnings.filterwarnings("ignore", "Sparse", UserWarning)
    on_gpu = [suite for suite in JOBS if suite != "cpu"]
    suites = arguments.suite or _default_suites()
    if set(suites) & set(on_gpu) and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, and only --suite cpu runs without one")
    arguments.commit = arguments.commit or machine.git_commit()
    if not arguments.commit:
        sys.exit("git cannot tell the commit; give it with --commit")
    jobs = [
        (suite, job)
        for suite in dict.fromkeys(suites)
        for job in JOBS[suite]()
        if re.search(arguments.match, job.shape)
    ]
    if not jobs:
        sys.exit(f"--match is {arguments.match.pattern!r}, which no shape of these suites matches")
    return Runner(arguments).run(jobs)
