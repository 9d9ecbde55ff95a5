"""The process that touches the device. It takes a plan as JSON, and prints an event for each step.

`runner.py` starts it, and starts another if a contender crashes or hangs.
"""

import faulthandler
import json
import math
import pkgutil
import re
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from . import machine
from .problem import AbsentError, Call, Check, Options, Problem, Row
from .record import ALONE, EVENT, OURS, Result, rounded
from .timing import BusyTimer, GraphTimer, HostTimer, device_works

IDLE_SECONDS = 0.01  # before each sample, so that all start from the same power state
CACHED_BYTES = 32 << 30
REFUSALS = (ValueError, TypeError, NotImplementedError, AttributeError)


def tell(**event: Any) -> None:
    print(f"\n{EVENT}{json.dumps(event)}", flush=True)


def reason(error: Exception, device: torch.device) -> str:
    """Why a contender has no time. If it took the device with it, this process ends."""
    text = str(error).strip().partition("\n")[0][:200]
    if not device_works(device):
        tell(lost=text)
        sys.exit(1)
    if isinstance(error, AbsentError):
        return f"skipped: {text}"
    return f"refused: {text}" if isinstance(error, REFUSALS) else f"failed: {text or repr(error)}"


def contenders(
    problem: Problem, variants: list[str], with_peers: bool
) -> Iterator[tuple[str, Callable[[], Call], Check]]:
    for name, make in problem.ours.items():
        check = problem.own_checks.get(name, problem.check)
        yield name, partial(make, None), check
        for number, variant in enumerate(variants, 1):
            yield f"{name} #{number}", partial(make, variant), check
    if problem.busy_sm:
        yield ALONE, partial(problem.ours[OURS], None), problem.check
    for name, make_peer in problem.peers.items() if with_peers else ():
        yield name, make_peer, problem.own_checks.get(name, problem.check)


def measure(
    problem: Problem, device: torch.device, plan: dict[str, Any], left_out: dict[str, str]
) -> Result:
    """Verifies each contender, then times them in turns. One that fails is given its reason."""
    timers: dict[str, HostTimer | GraphTimer] = {}
    errors, failed = {}, {}
    for name, make, check in contenders(problem, plan["variants"], not plan["quick"]):
        if name in left_out:
            failed[name] = left_out[name]
        elif re.search(plan["contenders"], name):
            try:
                tell(contender=name, step="prepare")
                call = make()
                tell(contender=name, step="call")
                timer: HostTimer | GraphTimer
                if device.type == "cpu" or problem.eager_calls:
                    timer = HostTimer(call, problem.eager_calls or 1)
                else:
                    busy = problem.busy_sm and name != ALONE
                    timer = (BusyTimer if busy else GraphTimer)(call, problem.sets)
                output = timer.output()
                finite = bool(output.isfinite().all())
                tell(contender=name, step="check")  # which may make the reference
                error = check.error(output) if finite else math.nan
                if error <= check.tolerance:
                    timers[name], errors[name] = timer, float(f"{error:.3g}")
                else:
                    failed[name] = f"wrong: the error is {error:.3g}; expected {check.tolerance:g}"
            except Exception as error:
                failed[name] = reason(error, device)

    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(plan["rounds"]):
        for name in list(samples):
            tell(contender=name, step="time")
            time.sleep(IDLE_SECONDS)
            try:
                samples[name].append(timers[name].sample())
            except Exception as error:
                failed[name] = reason(error, device)
                del samples[name]
    us = {name: rounded(median(times)) for name, times in samples.items()}
    work = {"flop": round(problem.flop), "bytes": round(problem.nbytes), "fp8": problem.fp8}
    return {"us": us, "failed": failed, "errors": errors} | work


@torch.no_grad()
def main(plan: dict[str, Any]) -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    device, options = torch.device(plan["backend"]), Options(plan["seed"], plan["thorough"])
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU, and only --suite cpu runs without one")
        torch.cuda.set_stream(torch.cuda.Stream())
    rows: list[tuple[str, Row]] = [
        (suite, row)
        for suite, function in plan["suites"].items()
        for row in pkgutil.resolve_name(function)(options)
        if re.search(plan["match"], row.name)
    ]
    tell(machine=machine.describe(device), suites=[*dict.fromkeys(suite for suite, _ in rows)])
    for suite, row in rows[plan["done"] :]:
        tell(suite=suite, row={"name": row.name, "groups": row.groups})
        torch.manual_seed(zlib.crc32(row.name.encode()))
        try:
            result = measure(row.make(device), device, plan, plan["left_out"] | plan["crashed"])
        except Exception as error:
            result = {"failed": {OURS: f"failed: no inputs ({reason(error, device)})"}}
        tell(result=result)
        plan["crashed"] = {}
        if device.type == "cuda" and torch.cuda.memory_reserved() > CACHED_BYTES:
            torch.cuda.empty_cache()  # finished graphs' pools are not reused until then
    tell(finished=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
