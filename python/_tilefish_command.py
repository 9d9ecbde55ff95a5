"""Starts the `tilefish` executable that a wheel keeps beside the library.

This module lies outside the package so that the command does not wait for PyTorch to load.
"""

import os
import sys
from importlib.util import find_spec


def main() -> None:
    package = find_spec("tilefish")
    for folder in (package and package.submodule_search_locations) or ():
        executable = os.path.join(folder, "tilefish")
        if os.path.isfile(executable):
            os.execv(executable, ["tilefish", *sys.argv[1:]])
    sys.exit("tilefish: the package has no executable; reinstall it with pip")
