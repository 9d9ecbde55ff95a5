"""Hashes the machine code of each kernel in a built library.

    python3 bench/machine_code.py build/libtilefish.so [OTHER.so]

With one library it prints the hashes. With two it lists the kernels that differ, which shows with
no GPU whether a change to the source changed what runs.
"""

import argparse
import hashlib
import json
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# The header of a 64-bit executable ELF file for CUDA, which the library holds uncompressed.
CUBIN = re.compile(rb"\x7fELF\x02.{11}\x02\x00\xbe\x00", re.DOTALL)


def target_of(cubin: memoryview) -> int:
    """The compute capability, whose place in the flags depends on the ABI's version."""
    return cubin[0x31 if cubin[8] >= 8 else 0x30]


def sections(cubin: memoryview) -> Iterator[tuple[str, memoryview]]:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    size, count, names_at = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * size) for i in range(count)]
    names = bytes(cubin[headers[names_at][1] :][: headers[names_at][2]])
    for name, start, length in headers:
        yield names[name : names.index(0, name)].decode(), cubin[start : start + length]


def hashes(library: Path, targets: tuple[int, ...] = (80, 90)) -> dict[str, str]:
    """By kernel name. One hash covers a kernel's builds for every element type and target."""
    contents = library.read_bytes()
    builds: dict[str, list[bytes]] = defaultdict(list)
    for found in CUBIN.finditer(contents):
        cubin = memoryview(contents)[found.start() :]
        for name, code in sections(cubin) if target_of(cubin) in targets else ():
            if name.startswith(".text."):
                builds[name.removeprefix(".text.")].append(bytes(code))
    return {
        name: hashlib.sha256(b"".join(sorted(codes))).hexdigest()[:16]
        for name, codes in sorted(builds.items())
    }


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """The kernels that were changed, added or removed."""
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("other", type=Path, nargs="?")
    arguments = parser.parse_args()
    found = hashes(arguments.library)
    if not arguments.other:
        print(json.dumps(found, indent=1))
    elif changed := differences(found, hashes(arguments.other)):
        sys.exit("\n".join(changed))
    else:
        print(f"All {len(found)} kernels are the same.")


if __name__ == "__main__":
    main()
