"""Hashes the machine code of each kernel in a built library.

    python3 bench/machine_code.py build/libtilefish.so [OTHER.so]

With one library it prints the hashes. With two it lists the kernels that differ, which shows with
no GPU whether a change to the source changed what runs. It needs cuobjdump.
"""

import argparse
import hashlib
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


def sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    size, count, names_at = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * size) for i in range(count)]
    names = elf[headers[names_at][1] :]
    for name, start, length in headers:
        yield names[name : names.index(0, name)].decode(), elf[start : start + length]


def hashes(library: Path, targets: tuple[str, ...] = ("sm_80", "sm_90a")) -> dict[str, str]:
    """By kernel name. One hash covers a kernel's builds for every element type and target."""
    builds: dict[str, list[bytes]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cuobjdump", "--extract-elf", "all", str(library.absolute())]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        for cubin in Path(folder).glob("*.cubin"):
            if re.findall(r"sm_\w+", cubin.name)[-1] in targets:
                for name, code in sections(cubin.read_bytes()):
                    if name.startswith(".text."):
                        builds[name.removeprefix(".text.")].append(code)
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
