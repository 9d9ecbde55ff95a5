"""Least squares on the logarithm of time, and the regret of the picks that follow.

A pick depends only on how one case's candidates compare, and a model cannot see lengths that are on
the device. So each case gets a free factor, which also turns the model's unit into microseconds.
All share one overhead, for the launch that the models leave out.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from .model import SMS, Floats, Model, Refused

NOISE = 0.03  # an error beyond this counts by its size, not its square
SPREAD = 0.3  # moving a constant by this much costs as much as an error of NOISE in a whole case
LEAST_MOVE = 0.01


@dataclass
class Case:
    flags: str
    bandwidth: float
    search: int
    us: dict[str, float]  # by full name
    searches: list[int]  # one for each of `us`


def read(model: Model, paths: Iterable[Path]) -> tuple[list[Case], int]:
    """Also counts the candidates that the planner now refuses. The later of two timings counts."""
    timings: dict[tuple[str, float], dict[str, float]] = {}
    for path in paths:
        for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                if not all(0 < us < np.inf for us in row["us"].values()):
                    raise ValueError
                key, sms = (row["case"], float(row["bandwidth"])), row["sms"]
                timings.setdefault(key, {}).update(row["us"])
            except (ValueError, LookupError, TypeError, AttributeError):
                raise Refused(f"{path}:{number} is not a line of time_candidates") from None
            if sms != SMS:
                raise Refused(f"{path}:{number} is from a GPU of {sms} SMs; the model has {SMS}")
    cases, refused = [], 0
    for (flags, bandwidth), times in timings.items():
        case, searches = Case(flags, bandwidth, model.search(flags, None, bandwidth), {}, []), {}
        times.pop("", None)  # the library's own choice, which is not named
        for variant, us in times.items():
            try:
                search, name = model.plan(flags, variant, bandwidth)
            except Refused:
                refused += 1
                continue
            # A choice that was left open must not move with the costs.
            searches[name] = search if name == variant else model.search(flags, name, bandwidth)
            case.us[name] = us
        case.searches.extend(searches.values())
        cases.append(case)
    return [case for case in cases if len(case.us) > 1], refused


class Errors:
    """The errors of the model as it is set, scaled for least squares."""

    def __init__(self, model: Model, cases: Sequence[Case]) -> None:
        self.model = model
        self.searches = [search for case in cases for search in case.searches]
        self.owner = np.repeat(np.arange(len(cases)), [len(case.us) for case in cases])
        times = [np.array(list(case.us.values())) for case in cases]
        self.log_us = np.log(np.concatenate(times))
        # Each case weighs 1, most of it on the candidates that could be picked.
        weights = [(us.min() / us) ** 2 for us in times]
        self.weight = np.concatenate([each / each.sum() for each in weights])

    def costs(self) -> Floats:
        return self.model.price(self.searches)

    def __call__(self, overhead: float) -> Floats:
        error = np.log(self.costs() + overhead) - self.log_us
        trust = self.weight
        for _ in range(8):
            centre = np.bincount(self.owner, trust * error) / np.bincount(self.owner, trust)
            error -= centre[self.owner]
            trust = self.weight / np.hypot(1, error / NOISE)
        return np.asarray(np.sqrt(trust) * error / NOISE)


def _felt(errors: Errors, start: Floats) -> Iterator[int]:
    """The constants that some cost depends on."""
    costs = errors.costs()
    for index in range(len(start)):
        for factor in (0.5, 2):
            errors.model.set(np.where(np.arange(len(start)) == index, start * factor, start))
            if (errors.costs() != costs).any():
                yield index
                break


def fit(model: Model, cases: Sequence[Case]) -> Floats:
    """New values, of three digits. The model keeps its own."""
    start, errors = model.values, Errors(model, cases)
    overhead, free = errors.costs().min() / 2, list(_felt(errors, start))
    values = start.copy()

    def residuals(moves: Floats) -> Floats:
        values[free] = start[free] * np.exp(moves[1:])
        model.set(values)
        return np.concatenate([errors(overhead * np.exp(moves[0])), moves / SPREAD])

    moves = least_squares(residuals, np.zeros(1 + len(free)), ftol=1e-4, max_nfev=40).x
    residuals(moves)
    model.set(start)
    rounded = np.array([float(f"{value:.3g}") for value in values])
    return np.where(abs(values - start) > LEAST_MOVE * start, rounded, start)


@dataclass
class Pick:
    case: Case
    variant: str  # the planner's pick or, if that was not timed, the cheapest that was
    timed: bool

    @property
    def best(self) -> str:
        return min(self.case.us, key=self.case.us.__getitem__)

    @property
    def regret(self) -> float:
        return self.case.us[self.variant] / self.case.us[self.best]


def picks(model: Model, cases: Sequence[Case], values: Floats) -> list[Pick]:
    start, found = model.values, []
    model.set(values)
    for case in cases:
        first = next(iter(model.offers(case.search)))
        pick = model.plan(case.flags, first, case.bandwidth)[1]
        cheapest = list(case.us)[model.price(case.searches).argmin()]
        found.append(Pick(case, pick if pick in case.us else cheapest, pick in case.us))
    model.set(start)
    return found
