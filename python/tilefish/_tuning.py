"""Loading what `tilefish tune` found."""

import os

from . import _native


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Makes later GPU calls use the variants in a tuning file; None goes back to the defaults.

    It replaces any file loaded before, and TILEFISH_TUNING's. A missing or damaged file raises
    ValueError, with the line's number, and changes nothing.
    """
    _native.load_tuning(None if path is None else os.fsencode(path))
