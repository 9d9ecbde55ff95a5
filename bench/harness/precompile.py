"""Fills the peers' disk caches from many processes. A run would compile one kernel at a time."""

import multiprocessing
import os
import pkgutil
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

from .problem import Options


def jobs(suites: Iterable[str], match: str, seed: int = 0) -> list[Callable[[], None]]:
    """Each once, for the rows of these `module:function` whose names match."""
    rows = (row for suite in suites for row in pkgutil.resolve_name(suite)(Options(seed)))
    return [*dict.fromkeys(j for row in rows if re.search(match, row.name) for j in row.compiles)]


def _failure(job: Callable[[], None]) -> str | None:
    try:
        job()
    except Exception as error:
        return repr(error)[:300]
    return None


def run(suites: Iterable[str], match: str, seed: int) -> int:
    """Returns 1 if a job failed."""
    wanted, began = jobs(suites, match, seed), time.monotonic()
    processes = max(1, len(os.sched_getaffinity(0)) - 2)
    failed: Counter[str] = Counter()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for job, why in zip(wanted, pool.map(_failure, wanted), strict=True):
            if why:
                if why not in failed:
                    print(f"{job}: {why}", flush=True)
                failed[why] += 1
    done = len(wanted) - failed.total()
    print(f"compiled {done} of {len(wanted)} kernels in {time.monotonic() - began:.0f} s")
    return int(bool(failed))
