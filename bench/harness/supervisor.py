"""Runs a plan in a worker process, and goes on in another if that one dies or hangs.

A bad address leaves a process's GPU context unusable, a library may abort, and a hung kernel never
returns. Each is put down to the contender whose turn it was, and the row runs again without it.
"""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .record import EVENT, OURS, is_ours

Event = dict[str, Any]
SLOW = 10  # times the timeout, where a peer may be compiling or a reference is being made


class _Worker:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.deadline = math.inf
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "harness.worker", json.dumps(plan)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # The log tells which variant ran.
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(sys.path), "TILEFISH_LOG": str(int(plan["log"]))},
            preexec_fn=os.setpgrp,  # so that the peers' compilers end with it
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self._process.poll() is None and time.monotonic() < self.deadline:
            time.sleep(0.05)
        self.stop()

    def stop(self) -> int:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def events(self) -> Iterator[Event]:
        for line in self._process.stdout or ():
            if line.startswith(EVENT) and line.endswith("\n"):  # a kill may cut the last one short
                yield json.loads(line.removeprefix(EVENT))
            elif logged := re.match(r"tilefish: \S+ runs (\S+)", line):
                yield {"variant": logged[1]}
            elif line.strip():
                print(line, end="", file=sys.stderr)


def supervised(plan: dict[str, Any], timeout: float, restarts: int) -> Iterator[Event]:
    """The event with "machine" and "suites", and then one with "suite" and "row" for each row."""
    plan = plan | {"done": 0, "crashed": {}, "left_out": {}}
    crashes: Counter[str] = Counter()
    for attempt in range(max(0, restarts) + 1):
        worker, lost, started = _Worker(plan), "", False
        at: Event = {}  # the row, contender and step under way
        variants: dict[str, dict[str, None]] = {}
        try:
            for event in worker.events():
                worker.deadline = math.inf
                if "finished" in event:
                    return
                if "machine" in event:
                    started = True
                    yield from [] if attempt else [event]
                elif "variant" in event and at.get("step") == "call":
                    variants.setdefault(at["contender"], {})[event["variant"]] = None
                elif "result" in event:
                    ran = {name: " ".join(names) for name, names in variants.items()}
                    yield at | {"row": at["row"] | event["result"] | {"variants": ran}}
                    plan.update(done=plan["done"] + 1, crashed={})
                    at, variants = {}, {}
                elif "row" in event or "step" in event:
                    at |= event
                elif "lost" in event:
                    lost = event["lost"] or "the device stopped working"
                    break
                step, ours = at.get("step"), is_ours(at.get("contender", ""))
                prompt = step == "time" or (ours and step != "check")
                patience = timeout * (1 if prompt else SLOW)
                worker.deadline = time.monotonic() + patience
            if time.monotonic() >= worker.deadline:
                lost = f"it took over {patience:g} s"
        finally:
            status = worker.stop()
        why = f"crashed: {lost or f'the process ended with status {status}'}"
        if not started:
            sys.exit(f"the benchmark's worker ended with status {status}")
        if not at:
            continue
        print(f"{at['row']['name']}: {at.get('contender', 'making the inputs')} {why}", flush=True)
        plan["crashed"][name := at.get("contender", OURS)] = why
        crashes[name] += 1
        if crashes[name] > 1 and name != OURS:
            plan["left_out"][name] = "skipped: it crashed twice in this run"
        if "contender" not in at or attempt >= restarts:  # the row will not run again
            yield at | {"row": at["row"] | {"failed": plan["crashed"]}}
            plan.update(done=plan["done"] + 1, crashed={})
    sys.exit("no restarts are left: stopping")
