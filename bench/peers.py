"""Races Tilefish against its peers, verifies what it timed, and writes one record per device.

Suites that run separately on one device and commit add up in the output folder's record.
--merge joins records from several folders likewise. A record of another commit is kept, and the run
refused, unless --replace is given.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from race import record


def _at_least_one(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}; expected 1 or more")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is {text!r}: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # fmt: off
    add("--suite", nargs="+", action="extend", choices=record.SUITES, metavar="NAME",
        help=f"{', '.join(record.SUITES)}. Default: those for the best device present")
    add("--match", type=_pattern, default="", metavar="REGEX", help="run only these shapes")
    add("--output", type=Path, default=Path(__file__).parent / "results", metavar="DIR",
        help="where records go (default: bench/results)")
    add("--replace", action="store_true",
        help="discard a record in --output that is of another commit or other versions")
    add("--tilefish", type=Path, metavar="PATH", help="run this command's check; keep the verdict")
    add("--commit", help="the commit to record (default: from git, marked if dirty)")
    add("--rounds", type=_at_least_one, default=5, help="samples for each median (default: 5)")
    add("--thorough", action="store_true",
        help="try both of SDPA's layouts on every shape of the sweep, not once per head shape")
    add("--timeout", type=_at_least_one, default=60, metavar="SECONDS",
        help="when a shape counts as hung (default: 60)")
    add("--restarts", type=int, default=3,
        help="how often to go on in a fresh process after a GPU fault or hang (default: 3)")
    add("--merge", nargs="+", type=Path, metavar="RECORD",
        help="run nothing, and join these records into one in --output; later rows win")
    add("--resume", type=int, default=0, help=argparse.SUPPRESS)
    # fmt: on
    return parser.parse_args()


def merge_files(paths: list[Path], folder: Path, replace: bool) -> None:
    merged = None
    for path in paths:
        try:
            merged = record.merge(merged, record.load(path)) if merged else record.load(path)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot merge {path}: {error}")
    if merged:
        print(record.save(record.continued(merged, folder, replace), folder))


def main() -> int:
    arguments = parse_arguments()
    if arguments.merge:
        merge_files(arguments.merge, arguments.output, arguments.replace)
        return 0
    os.environ["TILEFISH_LOG"] = "1"  # it is how the library tells which variant it chose
    from race import runner  # PyTorch takes seconds to load, and only a race needs it

    return runner.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
