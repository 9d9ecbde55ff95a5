"""Runs the suites that were asked for, and saves or compares each row as it comes."""

import os
import re
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from itertools import groupby
from pathlib import Path

from suites import DRAWN, FORMER, HOPPER, SUITES

from . import record
from .console import Console
from .record import Record, Result
from .supervisor import Event, supervised


def _output(*command: str) -> str:
    """Empty if the program is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return "" if done.returncode else done.stdout.strip()


def _gpu(fact: str) -> str:
    return _output("nvidia-smi", f"--query-gpu={fact}", "--format=csv,noheader").partition("\n")[0]


def _git_commit() -> str:
    """HEAD, marked if anything but the results differs from it."""
    commit = _output("git", "rev-parse", "--short=12", "HEAD")
    changes = _output("git", "status", "--porcelain", "--", ":/", ":(top,exclude)bench/results")
    if not commit:
        sys.exit("git cannot tell the commit; give it with --commit or TILEFISH_COMMIT")
    return f"{commit}-dirty" if changes else commit


def chosen_suites(arguments: Namespace) -> list[str]:
    names = [FORMER.get(name, name) for name in arguments.suite or ()]
    names += DRAWN * (arguments.random is not None)
    if names:
        return list(dict.fromkeys(names))
    capability = _gpu("compute_cap")
    if not capability:
        return ["cpu"]
    if not capability.startswith("9.") or os.environ.get("TILEFISH_ARCH") == "sm80":
        return ["portable"]
    return [name for name in HOPPER if name != "eager" or not arguments.quick]


def _verdict(command: Path, backend: str) -> str:
    try:
        check = [str(command.absolute()), "check", "--device", backend]
        done = subprocess.run(check, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"tilefish check did not run: {error}")
        return "not run"
    verdict = "failed" if done.returncode else "passed"
    lines = (done.stdout + done.stderr).splitlines() if done.returncode else []
    print(f"tilefish check {verdict}", *(x for x in lines if not x.endswith(" ok")), sep="\n")
    return verdict


class Recorder:
    """Adds rows to the output folder's record. A suite is left as it was until its first row."""

    def __init__(self, arguments: Namespace, start: Event, check: str | None) -> None:
        machine, self._folder, self._replace = start["machine"], arguments.output, arguments.replace
        self._empty = record.new(machine["backend"], machine["device"])
        date = time.strftime("%F", time.gmtime())
        driver = {"driver": _gpu("driver_version")} if machine["backend"] == "cuda" else {}
        origin = {"commit": arguments.commit, "date": date}
        origin["versions"] = machine["versions"] | driver
        self._runs: dict[str, record.Run] = {}
        for suite in start["suites"]:
            pattern = SUITES[suite].kernels
            kernels = {k: v for k, v in machine["kernels"].items() if re.search(pattern, k)}
            self._runs[suite] = origin | {"check": check, "kernels": kernels, "rows": []}
        self._joined(self._runs)  # refuses now what it would refuse later
        print(f"commit {arguments.commit}: {record.path_of(self._empty, self._folder)}")

    def _joined(self, runs: dict[str, record.Run]) -> Record:
        return record.joined(self._empty | {"suites": runs}, self._folder, self._replace)

    def take(self, suite: str, row: Result) -> Result:
        record.save(self._joined({suite: self._runs[suite] | {"rows": [row]}}), self._folder)
        return row


class Comparer:
    """Gives rows the peers' times from the output folder's record, and writes nothing."""

    def __init__(self, arguments: Namespace, start: Event) -> None:
        stored = record.new(start["machine"]["backend"], start["machine"]["device"])
        path = record.path_of(stored, arguments.output)
        print(f"peers' times: {path}" if path.exists() else f"no peers' times: {path} is missing")
        suites = (record.load(path) if path.exists() else stored)["suites"]
        self._us = {
            (suite, row["name"]): row.get("us", {})
            for suite, run in suites.items()
            for row in run["rows"]
        }
        for number, variant in enumerate(arguments.variant, 1):
            print(f"#{number} is {variant}")

    def take(self, suite: str, row: Result) -> Result:
        stored = self._us.get((suite, row["name"]), {})
        peers = {name: us for name, us in stored.items() if not record.is_ours(name)}
        return row | {"us": peers | row.get("us", {})}


def run(arguments: Namespace) -> int:
    """Returns 1 if Tilefish was wrong or failed anywhere. A refusal is only recorded."""
    if not arguments.quick:
        arguments.commit = arguments.commit or _git_commit()
    plan = {key: vars(arguments)[key] for key in ("quick", "rounds", "thorough")}
    plan |= {"match": arguments.match, "contenders": arguments.contenders}
    plan |= {"variants": arguments.variant, "seed": arguments.random or 0}
    console, began, wrong, previous = Console(), time.monotonic(), False, None
    verdicts: dict[str, str] = {}
    keeper: Recorder | Comparer
    # The CPU and the eager calls, which would be timed with their log, have workers of their own.
    workers = groupby(chosen_suites(arguments), lambda s: (s == "cpu", s != "eager"))
    for (on_cpu, log), names in workers:
        backend = "cpu" if on_cpu else "cuda"
        if arguments.tilefish and backend not in verdicts:
            verdicts[backend] = _verdict(arguments.tilefish, backend)
        plan |= {"backend": backend, "log": log, "suites": {s: SUITES[s].rows for s in names}}
        for event in supervised(plan, arguments.timeout, arguments.restarts):
            if "machine" in event:
                device = event["machine"]["device"]
                if arguments.quick:
                    keeper = Comparer(arguments, event)
                else:
                    keeper = Recorder(arguments, event, verdicts.get(backend))
                continue
            suite, row = event["suite"], {key: v for key, v in event["row"].items() if v}
            if suite != previous:
                print(f"{suite} on {device}, in us (at {time.monotonic() - began:.0f} s)")
            console.row(suite, keeper.take(suite, row), device)
            wrong, previous = wrong or record.is_wrong(row), suite
    if not previous:
        sys.exit(f"--match is {arguments.match!r}, which no row of these suites matches")
    console.means()
    print(f"done in {time.monotonic() - began:.0f} s")
    return int(wrong or any(verdict != "passed" for verdict in verdicts.values()))
