"""The records of `python -m bench.engine`: a table for each, and speeds for the README."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from harness.ratios import Summary, times

from .markdown import table

FORMAT = 1
_MODELS = {"llama-3-8b": "Llama-3-8B", "qwen3-30b-a3b": "Qwen3-30B-A3B"}
_WEIGHTS = {"bf16": "bf16", "fp8": "FP8", "nvfp4": "NVFP4"}
_PEERS = {"stock": "stock", "marlin": "Marlin"}
_OURS = {"attention": "Tilefish's attention", "tilefish": "Tilefish", "tilefish8": "Tilefish x FP8"}
_MEASURES = {"decode_tokens_per_s": "decode", "prefill_tokens_per_s": "prefill", "whole_s": "whole"}


def _label(engine: str) -> str:
    weights, kernels = engine.split("-")
    return f"{_WEIGHTS[weights]}, {(_PEERS | _OURS)[kernels]}"


class Race:
    """Engines that were timed in one run. Ours are set against the fastest of the others."""

    def __init__(self, path: Path) -> None:
        self.record = json.loads(path.read_text(encoding="utf-8"))
        if self.record["format"] != FORMAT:
            raise ValueError(f"format is {self.record['format']!r}; expected {FORMAT}")
        self.engines: dict[str, dict[str, Any]] = self.record["engines"]
        if failed := [name for name, result in self.engines.items() if "error" in result]:
            raise ValueError(f"the engine {failed[0]} failed")
        self.peers = [name for name in self.engines if name.split("-")[1] in _PEERS]
        if not self.peers:
            raise ValueError("no engine has vLLM's own kernels")
        self.first = self.engines[self.peers[0]]

    def speed(self, engine: str, case: str, measure: str) -> float:
        def rate(name: str) -> float:
            value = float(self.engines[name]["cases"][case][measure])
            return 1 / value if measure == "whole_s" else value

        return rate(engine) / max(map(rate, self.peers))

    def summary(self, engine: str, measure: str, cases: tuple[str, ...]) -> Summary:
        speeds = [self.speed(engine, case, measure) for case in cases]
        peer = f"vLLM's own {_WEIGHTS[self.peers[0].split('-')[0]]}"
        return Summary(len(speeds), geometric_mean(speeds), min(speeds), [peer], {}, None)

    def _cell(self, engine: str, case: str, measure: str) -> str:
        value = self.engines[engine]["cases"][case][measure]
        text = f"{value:.2f} s" if measure == "whole_s" else f"{value:,.0f}"
        if engine in self.peers:
            return text
        return f"{text} ({times(self.speed(engine, case, measure))})"

    def sections(self) -> Iterator[str]:
        cache = self.first["options"].get("kv_cache_dtype")
        settings = [
            _MODELS.get(self.record["model"], self.record["model"]),
            f"against {_WEIGHTS[self.peers[0].split('-')[0]]}",
            "vLLM's defaults" if self.record["defaults"] else "lean settings",
            *[f"cache in {cache}"] * bool(cache),
        ]
        yield f"**{', '.join(settings)}**"
        columns = [
            (case, measure)
            for case in self.first["cases"]
            for measure in list(_MEASURES)[: None if case == "chat" else 1]
        ]
        header = ["Engine", *(f"{case}: {_MEASURES[measure]}" for case, measure in columns), "Gap"]
        is_cold = "first_token_s" in self.first
        lines = (
            [
                _label(name),
                *(self._cell(name, *column) for column in columns),
                "" if result.get("largest_gap") is None else f"{result['largest_gap']:.2f}",
                *([f"{result['first_token_s']:.0f} s"] if is_cold else []),
            ]
            for name, result in self.engines.items()
        )
        yield table(header + ["Cold start"] * is_cold, lines)

    def origin(self) -> str:
        versions = ", ".join(f"{name} {number}" for name, number in self.first["versions"].items())
        return f"{self.first['device']} at `{self.record['commit']}` ({versions})"


def sections(races: list[Race]) -> Iterator[str]:
    for race in races:
        yield from race.sections()
    yield f"Measured on {' and '.join(dict.fromkeys(race.origin() for race in races))}."
