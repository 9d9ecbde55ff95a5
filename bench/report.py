"""Renders the tables of docs/performance.md and the README's headline table from the records.

Each goes between the lines `<!-- results:begin -->` and `<!-- results:end -->` of its page. The
README's chart is drawn too.
"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from race import record
from race.record import Record
from render.headlines import CHART, headline, speed_chart
from render.races import sections
from render.tools import stress_sections, tool_sections

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
ROOT = Path(__file__).resolve().parent.parent


def performance(records: list[Record]) -> str:
    return "\n\n".join(section for results in records for section in sections(results))


PAGES: dict[str, Callable[[list[Record]], str]] = {
    "README.md": headline,
    "docs/performance.md": performance,
}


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page")
    arguments = parser.parse_args()
    path = arguments.root / "bench/results"
    stale = []
    try:
        records = []
        stress: list[str] = []
        for path in sorted((arguments.root / "bench/results").glob("*.json")):
            if path.stem.endswith("-stress"):
                stress += stress_sections(path)
            else:
                records.append(record.load(path))
        records.sort(key=lambda results: (results["backend"] == "cpu", results["device"]))
        tools: list[str] = []
        for path in sorted((arguments.root / "bench/results").glob("*.jsonl")):
            tools += tool_sections(path)
        for name, render in PAGES.items():
            path = arguments.root / name
            page = path.read_text(encoding="utf-8")
            parts = [render(records), *(tools + stress if render is performance else [])]
            text = "\n\n".join(filter(None, parts))
            rendered = splice(page, text or "Nothing has been measured.")
            if renew(path, rendered, not arguments.check):
                stale.append(name)
        path = arguments.root / CHART
        if renew(path, speed_chart(records), not arguments.check):
            stale.append(CHART)
    except KeyError as error:
        sys.exit(f"{path}: a result has no {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if stale and arguments.check:
        sys.exit(f"{' and '.join(stale)}: not as the records say; run python bench/report.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
