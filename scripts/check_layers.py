"""Checks that the includes in src/ point down only, and that no files depend on each other."""

import re
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
# The files directly in src/ are the path of a call, and the lists of all operators.
LAYERS = (
    ("core",),
    ("cuda", "cpu"),
    ("call",),
    ("quant",),
    ("attention", "gemm", "layer", "bsr"),
    ("moe",),
    ("library",),
)
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def folder_of(path: Path) -> str:
    return Path(path.parts[0]).stem


def family_of(path: Path) -> str | None:
    return next((part for part in path.parts if re.fullmatch(r"sm\d+", part)), None)


def module_of(path: Path) -> str:
    """A C file and its header count as one."""
    return str(path.with_suffix("") if path.suffix in (".c", ".h") else path)


def faults() -> list[str]:
    found = []
    uses = defaultdict(set)
    for file in sorted(SOURCE.rglob("*.[ch]*")):
        user = file.relative_to(SOURCE)
        for used in map(Path, re.findall(r'#include "(?!tilefish\.h)(.+)"', file.read_text())):
            own, other = folder_of(user), folder_of(used)
            if own != other and HEIGHT[other] >= HEIGHT[own]:
                found.append(f"{user} includes {used}, which is not below it")
            if family_of(used) not in (None, family_of(user)):
                found.append(f"{user} includes {used}, of another GPU family")
            if module_of(used) != module_of(user):
                uses[module_of(user)].add(module_of(used))
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        found.append("these include each other: " + ", ".join(error.args[1]))
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
