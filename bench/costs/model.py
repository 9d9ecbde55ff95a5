"""The planners' cost models, compiled from this tree with constants that can change."""

import ctypes
import re
import subprocess
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_void_p
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROOT = Path(__file__).resolve().parents[2]
NUMBER = r"(\d[\d.]*(?:e[-+]?\d+)?)"
LISTENER = ctypes.CFUNCTYPE(None, c_char_p, c_double)
SMS = 132  # of the described GPU

Floats = NDArray[np.float64]


class Refused(ValueError):
    pass


@dataclass
class Constant:
    """A number in the sources: the first group of the `index`th match of `pattern`."""

    name: str
    file: Path  # from the root
    pattern: str
    index: int
    cell: c_double

    def find(self, text: str) -> re.Match[str]:
        found = list(re.finditer(self.pattern, text))[self.index :]
        if not found:
            raise Refused(f"{self.file} does not give {self.name} as a plain number")
        return found[0]


class _Registered(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("name", c_char_p), ("value", c_void_p))


def _build(folder: Path) -> None:
    flags = "-DTILEFISH_CUDA=OFF", "-DTLF_FITTING=ON", "-DCMAKE_C_FLAGS_RELEASE=-O1"
    for command in (
        ["-S", str(ROOT), "-B", str(folder), *flags],
        ["--build", str(folder), "--target", "cost_model"],
    ):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        if done.returncode:
            raise Refused(f"the model does not build:\n{done.stdout}{done.stderr}")


class Model:
    def __init__(self, folder: Path) -> None:
        _build(folder)
        self._c = ctypes.CDLL(str(folder.resolve() / "bench/costs/libcost_model.so"))
        self._c.variant_cost.restype = self._c.keep_search.restype = c_void_p
        self.constants = [*self._named(), *self._of_variants()]

    def _named(self) -> Iterator[Constant]:
        total = c_int.in_dll(self._c, "constant_count").value
        for each in (_Registered * total).in_dll(self._c, "constants"):
            name, file = each.name.decode(), Path(each.file.decode()).resolve().relative_to(ROOT)
            pattern = rf"TLF_COST\({name},\s*{NUMBER}\)"
            yield Constant(name, file, pattern, 0, c_double.from_address(each.value))

    def _of_variants(self) -> Iterator[Constant]:
        pattern, name = rf"(?m)^\w*VARIANT\(.*,\s*{NUMBER}\)", c_char_p()
        for path in sorted(ROOT.glob("src/*/*/variants.def")):
            file = path.relative_to(ROOT)
            _, operator, family, _ = file.parts
            table = byref(c_int.in_dll(self._c, f"tlf_{operator}_variants"))
            for index in count():
                address = self._c.variant_cost(table, family.encode(), index, byref(name))
                if not address:
                    break
                if (cell := c_double.from_address(address)).value:
                    yield Constant((name.value or b"").decode(), file, pattern, index, cell)

    @property
    def values(self) -> Floats:
        return np.array([constant.cell.value for constant in self.constants])

    def set(self, values: ArrayLike) -> None:
        for constant, value in zip(self.constants, np.asarray(values), strict=True):
            constant.cell.value = value

    def plan(self, case: str, variant: str | None, bandwidth: float) -> tuple[int, str]:
        """A search, and the full name of what it picks, with every choice spelt out."""
        name, _, flags = case.encode().partition(b" ")
        said = c_char_p()
        kept: int | None = self._c.keep_search(
            name, flags, variant.encode() if variant else None, c_double(bandwidth), byref(said)
        )
        text = (said.value or b"").decode()
        if not kept:
            raise Refused(f"{case}: {text}")
        return kept, text

    def search(self, case: str, variant: str | None = None, bandwidth: float = 0) -> int:
        """`case` is as `tilefish bench` takes it. A `bandwidth` of 0 is the H100's own."""
        return self.plan(case, variant, bandwidth)[0]

    def price(self, searches: Sequence[int]) -> Floats:
        costs = np.empty(len(searches))
        kept = (c_void_p * len(searches))(*searches)
        self._c.price(kept, len(searches), costs.ctypes.data_as(POINTER(c_double)))
        return costs

    def offers(self, search: int) -> dict[str, float]:
        """The candidates that the planner weighs, with their costs. The first is its pick."""
        found: dict[str, float] = {}
        each = LISTENER(lambda name, cost: found.setdefault(name.decode(), cost))
        self._c.list_offers(c_void_p(search), each)
        return dict(sorted(found.items(), key=lambda offer: offer[1]))


def rewritten(constants: Sequence[Constant], old: Floats, new: Floats) -> dict[Path, str]:
    """The new text of each file in which a number changes."""
    texts: dict[Path, str] = {}
    for constant, before, after in zip(constants, old, new, strict=True):
        if before == after:
            continue
        text = texts.get(constant.file) or (ROOT / constant.file).read_text()
        match = constant.find(text)
        if float(match[1]) != before:
            raise Refused(f"{constant.file} has {match[1]} for {constant.name}, not {before:g}")
        texts[constant.file] = f"{text[: match.start(1)]}{after:g}{text[match.end(1) :]}"
    return texts
