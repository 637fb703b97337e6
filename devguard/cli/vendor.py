"""`devguard vendor`: copies the guard into a project that wants no dependency."""

import os
from importlib.resources import files

from devguard import __version__
from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.fix.write import replace_file
from devguard.linter.semantic.names import GUARD_COPY

DEFAULT_NAME = "_devguard.py"
# The project's linter, import sorter and formatter may have other settings than ours.
_HEADER = f"""\
# Copied from devguard {__version__}. To update it, run `devguard vendor` again.
# flake8: noqa
# ruff: noqa: PGH004
# isort: skip_file
# fmt: off
"""


def vendor(path: str) -> str:
    """Returns the file that it wrote. It replaces only an earlier copy."""
    if os.path.isdir(path):
        path = os.path.join(path, DEFAULT_NAME)
    folder, name = os.path.split(os.path.abspath(path))
    if not name.endswith(".py") or not name.removesuffix(".py").isidentifier():
        raise DevguardError(
            f"{path}: give a folder that exists, or a .py file that can be imported"
        )
    if not os.path.isdir(folder):
        raise DevguardError(f"{path}: its folder does not exist")
    if os.path.exists(path):
        with open(path, "rb") as file:
            if f"\n{GUARD_COPY} = ".encode() not in file.read():
                raise DevguardError(f"{path}: it exists, and is not a copy of the guard")
    # Read as data, since importing it would load torch.
    guard = (files("devguard") / "runtime" / "guard.py").read_bytes()
    try:
        replace_file(path, _HEADER.encode() + guard)
    except SourceError as error:
        raise DevguardError(f"{path}: {error.cause}") from None
    return os.path.abspath(path)
