"""Makes the virtual environment for the tests or the linters, and installs only what it lacks.

If this interpreter has PyTorch, the environment borrows its packages. --system-site-packages would
not do: from inside another virtual environment it shows the base interpreter's packages instead.
With no network, it goes on as long as the essential packages are there.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

# Module: requirement. The linters are pinned, since each release finds something new.
BUILD = {"torch": "torch>=2.5", "numpy": "numpy", "pytest": "pytest"}
ESSENTIAL = {"test": BUILD, "lint": BUILD | {"ruff": "ruff~=0.17.8", "mypy": "mypy~=2.5.0"}}
# Tests that need one of these are skipped without it.
OPTIONAL = {
    "accelerate": "accelerate",
    "compressed_tensors": "compressed-tensors",
    "hypothesis": "hypothesis",
    "safetensors": "safetensors",
    "scipy": "scipy",
    "transformers": "transformers",
    "tvm_ffi": "apache-tvm-ffi>=0.1.7",
}
# Where a package keeps dlpack.h. PyTorch's is new enough from 2.10 on.
DLPACK = {"tvm_ffi": "include/dlpack/dlpack.h", "torch": "include/ATen/dlpack.h"}


def evaluate(python: Path, code: str) -> str:
    return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()


def locate(python: Path, module: str) -> Path | None:
    """The folder of a package, found without importing it."""
    origin = evaluate(python, f"import importlib.util as u; print(u.find_spec({module!r}).origin)")
    return Path(origin).parent if origin not in ("", "None") else None


def borrow_packages(python: Path) -> None:
    """Puts this interpreter's package folders behind the environment's own."""
    folders = [p for p in sys.path if Path(p).name in ("site-packages", "dist-packages")]
    own = evaluate(python, "import sysconfig; print(sysconfig.get_path('purelib'))")
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    Path(own, "borrowed.pth").write_text("".join(lines))


def install(python: Path, packages: dict[str, str]) -> list[str]:
    """Returns the requirements that are still missing."""
    missing = [wanted for module, wanted in packages.items() if not locate(python, module)]
    if not missing:
        return []
    if not locate(python, "pip"):
        subprocess.run([python, "-m", "ensurepip"], stdout=subprocess.DEVNULL)
    print("Installing", *missing, flush=True)
    quiet = ["--quiet", "--disable-pip-version-check", "--retries", "1"]
    failed = subprocess.run([python, "-m", "pip", "install", *quiet, *missing]).returncode
    return missing if failed else []


def link_dlpack(python: Path, link: Path) -> None:
    for module, name in DLPACK.items():
        folder = locate(python, module)
        header = folder / name if folder else None
        if header and header.is_file() and "DLPackExchangeAPI" in header.read_text("utf-8"):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(header)
            return
    sys.exit(f"dlpack.h 1.3 is missing. Run: {python} -m pip install '{OPTIONAL['tvm_ffi']}'")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("purpose", choices=ESSENTIAL)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    python = folder / "bin/python"
    os.environ.pop("PYTHONPATH", None)

    if not python.exists():
        venv.create(folder, symlinks=True)
    same_version = evaluate(python, "import sys; print(sys.version)") == sys.version
    if same_version and importlib.util.find_spec("torch") and not locate(python, "torch"):
        borrow_packages(python)
    if missing := install(python, ESSENTIAL[arguments.purpose]):
        sys.exit(f"Could not install {', '.join(missing)} into {folder}")
    if missing := install(python, OPTIONAL):
        print(f"Going on without {', '.join(missing)}; any test that needs one is skipped.")
    link_dlpack(python, folder / "include/dlpack/dlpack.h")


if __name__ == "__main__":
    main()
