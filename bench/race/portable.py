"""The portable kernels, on the main shapes of the other suites but with goals of their own."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

import torch

import tilefish

from . import attention, bsr, nvfp4, record
from .contest import Job, Options
from .record import Goal, Group, Row


def in_use(device: torch.device) -> bool:
    """Whether this process runs the portable kernels: by TILEFISH_ARCH, or for want of a Hopper."""
    names = tilefish.variants("attention", device)
    return device.type == "cuda" and not any(name.startswith("sm90") for name in names)


def _run(job: Job, goal: Goal, group: Group | None, options: Options) -> list[Row]:
    """The job's first form, judged anew."""
    if not in_use(options.device) and options.device.type == "cuda":
        raise RuntimeError("this suite needs TILEFISH_ARCH=sm80 on a Hopper GPU")
    row = {key: value for key, value in job.run(options)[0].items() if key != "group"}
    row["goals"] = [record.judge(goal, row.get("us", {}), flops=0)]
    return [row | {"group": group.name} if group else row]


def _judged(jobs: Iterable[Job], shape: str, goal: Goal, group: Group | None = None) -> list[Job]:
    chosen = (job for job in jobs if re.fullmatch(shape, job.shape))
    return [Job(job.shape, partial(_run, job, goal, group)) for job in chosen]


def jobs() -> Iterator[Job]:
    yield from _judged(attention.sweep_jobs(), ".*", Goal(("flash",)), record.PORTABLE_SWEEP)
    yield from _judged(nvfp4.dual_jobs(), ".*", Goal(("cuBLAS",)), record.PORTABLE_DUAL)
    yield from _judged(nvfp4.small_jobs(), "M 16, N 4096, K 7168", Goal(("cuBLAS",), 2.0, 2.6))
    sparse = "block 128, 78% sparse, equal rows"
    yield from _judged(bsr.dense_jobs(), sparse, Goal(("dense cuBLAS",), 1.4, 2.0))
