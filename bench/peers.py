"""Times Tilefish against its peers, verifies what it timed, and keeps a record for each device.

Runs of one suite at one commit add up in the output folder's record, and --merge joins records from
other folders likewise. A suite that was recorded with other code is kept, and the run refused,
unless --replace is given. --quick times only Tilefish, against the record, and writes nothing.
"""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from harness import record, runner
from suites import FORMER, SUITES


def _at_least_one(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}; expected 1 or more")
    return int(text)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is {text!r}: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # fmt: off
    add("--suite", nargs="+", action="extend", choices=[*SUITES, *FORMER], metavar="NAME",
        help=f"{', '.join(SUITES)}. Default: those for the best device present")
    add("--match", type=_pattern, default="", metavar="REGEX", help="run only these rows")
    add("--contenders", type=_pattern, default="", metavar="REGEX", help="and these contenders")
    add("--random", type=int, metavar="SEED",
        help="run the -random suites, on shapes drawn from this seed")
    add("--quick", action="store_true",
        help="time only Tilefish, against the peers' times in --output, and write nothing")
    add("--variant", nargs="+", action="extend", default=[], metavar="VARIANT",
        help="time these too, beside the library's own choice; implies --quick")
    add("--output", type=Path, default=Path(__file__).parent / "results", metavar="DIR",
        help="where records are (default: bench/results)")
    add("--replace", action="store_true",
        help="discard a suite's rows in --output if they are of another commit or other versions")
    add("--tilefish", type=Path, metavar="PATH", help="run this command's check; keep the verdict")
    add("--commit", default=os.environ.get("TILEFISH_COMMIT"),
        help="the commit to record (default: $TILEFISH_COMMIT, or from git, marked if dirty)")
    add("--rounds", type=_at_least_one, default=5, help="samples for each median (default: 5)")
    add("--thorough", action="store_true",
        help="in the attention suite, try cuDNN on both layouts, as the other suites do")
    add("--timeout", type=_at_least_one, default=60, metavar="SECONDS",
        help="when a call counts as hung (default: 60); a peer has ten times as long to compile")
    add("--restarts", type=int, default=3,
        help="how often to go on in a fresh process after a crash or a hang (default: 3)")
    add("--compile", action="store_true",
        help="time nothing, and compile Humming's kernels for these rows, in parallel")
    add("--merge", nargs="+", type=Path, metavar="RECORD",
        help="run nothing, and add these records to those in --output; later rows win")
    # fmt: on
    arguments = parser.parse_args()
    arguments.quick |= bool(arguments.variant)
    return arguments


def merge(paths: list[Path], folder: Path, replace: bool) -> None:
    merged: dict[Path, record.Record] = {}
    for path in paths:
        try:
            fresh = record.load(path)
            target = merged.setdefault(record.path_of(fresh, folder), fresh | {"suites": {}})
            record.add(target, fresh, replace=False)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"cannot merge {path}: {error}")
    for joined in [record.joined(fresh, folder, replace) for fresh in merged.values()]:
        print(record.save(joined, folder))


def main() -> int:
    arguments = parse_arguments()
    if arguments.merge:
        merge(arguments.merge, arguments.output, arguments.replace)
        return 0
    if arguments.compile:
        from harness import precompile  # which needs PyTorch

        suites = (SUITES[name].rows for name in runner.chosen_suites(arguments))
        return precompile.run(suites, arguments.match, arguments.random or 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the worker is ended
    return runner.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
