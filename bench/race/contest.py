"""One contest: prepare the contenders for a shape, time them in turns, verify what was timed, and
turn the outcome into rows. A contender that fails is recorded with its reason, and the rest go on.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .record import OURS, Goal, Group, Row, judge, rounded
from .timing import Call, EagerTimer, GraphTimer, Timer, interleaved

PEER_TOLERANCE = 8.0  # peers may round intermediate results to 16 bits


@dataclass(frozen=True)
class Options:
    device: torch.device
    rounds: int = 5
    thorough: bool = False
    # The peers' winning settings, which later shapes of the same family reuse unless thorough.
    winners: dict[tuple[str, str], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """The work for one shape of a suite. Listing jobs is free; `run` makes the data."""

    shape: str
    run: Callable[[Options], list[Row]]


@dataclass(frozen=True)
class Expected:
    """fp64 values for the rows `rows` of an output's dimension `dim`."""

    values: Tensor
    rows: Tensor
    dim: int
    dtype: torch.dtype

    def error(self, output: Tensor) -> float:
        """The largest error over its tolerance, which is eps * (2 |value| + 4 RMS of its row)."""
        if not output.isfinite().all():
            raise ArithmeticError("the output holds NaN or infinity")
        rms = self.values.square().mean(-1, keepdim=True).sqrt()
        tolerance = torch.finfo(self.dtype).eps * (2 * self.values.abs() + 4 * rms) + 1e-30
        difference = output.index_select(self.dim, self.rows).double() - self.values
        return float((difference.abs() / tolerance).max())


@dataclass(frozen=True)
class Contender:
    """`calls` makes one call for each input set. Of contenders with one name, the fastest races."""

    name: str
    calls: Callable[[], Sequence[Call]]
    expected: Expected
    setting: str = ""


@dataclass(frozen=True)
class Entry:
    """A row to report: the contender that stands for Tilefish, and what it is held against."""

    form: str
    flops: float
    goals: Sequence[Goal]
    ours: str = OURS
    group: Group | None = None


def sampled_rows(total: int, device: torch.device, count: int = 48) -> Tensor:
    """All rows, or the first, the last and a random choice of the others."""
    if total <= count:
        return torch.arange(total, device=device)
    inner = torch.randperm(total - 2)[: count - 2] + 1
    return torch.cat([torch.tensor([0, total - 1]), inner]).to(device)


def reason(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"[:240]


@contextlib.contextmanager
def variant_log() -> Iterator[list[str]]:
    """Takes the lines that TILEFISH_LOG prints out of stderr, and gives their variants at exit."""
    variants: list[str] = []
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield variants
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            for line in log:
                if line.startswith(b"tilefish:"):
                    variants.append(line.split()[-1].decode())
                else:
                    os.write(2, line)


def _prepare(contender: Contender, device: torch.device) -> tuple[Timer, str]:
    """A timer, and the peer's setting or the variant that Tilefish chose."""
    with variant_log() as variants:
        calls = contender.calls()
        calls[0]()
        timer = GraphTimer(calls) if device.type == "cuda" else EagerTimer(calls)
    return timer, variants[-1] if variants else contender.setting


def _verify(contender: Contender, timer: Timer) -> float:
    error = contender.expected.error(timer.output)
    if error > (1 if contender.name.startswith(OURS) else PEER_TOLERANCE):
        raise ArithmeticError(f"the error is {error:.3g} times the tolerance")
    return error


def _heat(rivals: list[Contender], device: torch.device) -> tuple[Contender, Timer, str]:
    """The fastest of a contender's settings that work. If none does, it raises the last failure."""
    ready = {}
    for rival in rivals:
        try:
            timer, setting = _prepare(rival, device)
            if len(rivals) > 1:
                timer.sample()
                _verify(rival, timer)
            ready[setting] = rival, timer, setting
        except Exception:
            if rival is rivals[-1] and not ready:
                raise
    if len(ready) == 1:
        return next(iter(ready.values()))
    us = interleaved({setting: timer for setting, (_, timer, _) in ready.items()}, rounds=2)
    return ready[min(us, key=us.__getitem__)]


@dataclass
class _Outcome:
    us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def row(self, entry: Entry) -> Row:
        names = {entry.ours: OURS} | {name: name for g in entry.goals for name in g.against}

        def own(facts: dict[str, Any]) -> dict[str, Any]:
            return {shown: facts[name] for name, shown in names.items() if name in facts}

        us, settings = own(self.us), own(self.settings)
        row = {
            "form": entry.form,
            "group": entry.group.name if entry.group else None,
            "us": {name: rounded(time) for name, time in us.items()},
            "tflops": rounded(entry.flops / us[OURS] / 1e6) if OURS in us else None,
            "goals": [judge(goal, us, entry.flops) for goal in entry.goals],
            "error_over_tolerance": own(self.errors).get(OURS),
            "variant": settings.pop(OURS, None),
            "settings": settings,
            "failed": own(self.failed),
        }
        return {key: value for key, value in row.items() if value not in (None, "", {})}


def race(
    options: Options, contenders: Sequence[Contender], entries: Sequence[Entry], family: str = ""
) -> list[Row]:
    """Shapes that share a `family` share the peers' best settings, as found on the first."""
    outcome = _Outcome()
    chosen: dict[str, Contender] = {}
    timers: dict[str, Timer] = {}
    for name in dict.fromkeys(contender.name for contender in contenders):
        rivals = [contender for contender in contenders if contender.name == name]
        known = [rival for rival in rivals if rival.setting == options.winners.get((family, name))]
        try:
            chosen[name], timers[name], setting = _heat(known or rivals, options.device)
        except Exception as error:
            outcome.failed[name] = reason(error)
            continue
        if setting:
            outcome.settings[name] = setting
        if family and not options.thorough:
            options.winners[family, name] = chosen[name].setting

    us = interleaved(timers, options.rounds)
    for name, timer in timers.items():
        try:
            outcome.errors[name] = round(_verify(chosen[name], timer), 3)
            outcome.us[name] = us[name]
        except (ArithmeticError, IndexError, RuntimeError) as error:
            outcome.failed[name] = reason(error)
    return [outcome.row(entry) for entry in entries]
