"""Renders the measured tables of the README and of docs/, and the chart, from bench/results.

Each page's part goes between the lines `<!-- results:begin -->` and `<!-- results:end -->`.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import machine_code
from harness import record
from harness.record import Record
from render import engine, generate, performance, perplexity, readme, tools
from suites import SUITES

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
ROOT = Path(__file__).resolve().parent.parent


def splice(page: str, text: str) -> str:
    parts = re.split(f"(?s){BEGIN}.*?{END}", page)
    if len(parts) != 2:
        raise ValueError(f"it has {len(parts) - 1} of {BEGIN} ... {END}; expected 1")
    return f"{parts[0]}{BEGIN}\n{text}\n{END}{parts[1]}"


def renew(path: Path, text: str | None, write: bool) -> bool:
    """Whether the file differed from `text`, where None stands for no file."""
    if text == (path.read_text(encoding="utf-8") if path.exists() else None):
        return False
    if write and text is None:
        path.unlink()
    elif write and text is not None:
        path.write_text(text, encoding="utf-8")
    return True


def notices(records: list[Record], built: dict[str, str]) -> Iterator[str]:
    """The suites that were timed on other kernels. A change to host code alone does not show."""
    if not built:
        yield "the library has no GPU kernels to compare with the record"
        return
    for results in records:
        for suite, run in results["suites"].items():
            if suite in SUITES:
                own = {k: v for k, v in built.items() if re.search(SUITES[suite].kernels, k)}
                if changed := machine_code.differences(run["kernels"], own):
                    count = f"{len(changed)} changed kernels, such as {changed[0]}"
                    yield f"{suite} on {results['device']} is stale: {count}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    add("--check", action="store_true", help="write nothing; fail on a stale page")
    add("--library", type=Path, help="a built libtilefish.so: say which suites ran other kernels")
    arguments = parser.parse_args()
    path = folder = arguments.root / "bench/results"
    stale = []
    try:
        records, extras = [], []
        for path in sorted(folder.glob("*.jsonl"), reverse=True):
            extras += list(tools.tool_sections(path))
        for path in sorted(folder.glob("*.json")):
            if path.stem.endswith("-stress"):
                extras += list(tools.stress_sections(path))
            else:
                records.append(record.load(path))
        # First the GPU on which most suites ran.
        records.sort(key=lambda r: (r["backend"] == "cpu", -len(r["suites"]), r["device"]))
        races = {}
        for path in sorted(folder.glob("engine/*.json"), key=lambda path: path.stem):
            races[path.stem] = engine.Race(path)
        pages = {
            "README.md": readme.headlines(records, races),
            "docs/performance.md": "\n\n".join([*performance.sections(records), *extras]),
        }
        if races:
            pages["docs/vllm.md"] = "\n\n".join(engine.sections(list(races.values())))
        scores = []
        for path in sorted(folder.glob("perplexity/*.json")):
            scores += list(perplexity.sections(path))
        if scores:
            pages["docs/quantized.md"] = "\n\n".join(scores)
        speeds = []
        for path in sorted(folder.glob("generate/*.json")):
            speeds += list(generate.sections(path))
        if speeds:
            pages["docs/pytorch.md"] = "\n\n".join(speeds)
        for name, text in pages.items():
            path = arguments.root / name
            rendered = splice(path.read_text("utf-8"), text or "Nothing has been measured.")
            if renew(path, rendered, not arguments.check):
                stale.append(name)
        path = arguments.root / readme.CHART
        if renew(path, readme.speed_chart(records, races), not arguments.check):
            stale.append(readme.CHART)
        if arguments.library:
            path = arguments.library
            for notice in notices(records, machine_code.hashes(path)):
                print(f"Notice: {notice}.")
    except KeyError as error:
        sys.exit(f"{path}: a result has no {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if stale and arguments.check:
        sys.exit(f"{' and '.join(stale)}: not as the records say; run python bench/report.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
