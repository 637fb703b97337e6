"""Reads a file's bytes, and keeps what a search of its text found."""

import os
import time
from hashlib import sha256
from typing import NamedTuple

from devguard.linter.errors import SourceError
lazy from devguard.linter.syntax.notebook import Notebook

MAX_FILE_BYTES = 10_000_000
_MAX_NOTEBOOK_BYTES = 100_000_000  # most of a notebook is output
Stamp = tuple[int, int, int, int]
_SETTLED_NS = 2 * 10**9  # a file this new may change again without its times changing


class Record(NamedTuple):
    stamp: Stamp | None
    digest: bytes = b""
    size: int = 0
    imported: str = ""  # the words of its imports, joined by spaces, with "*" for a star import
    attributes: str = ""  # the words that follow a dot
    modules: str = ""  # the words between `from` and `import`
    is_triggered: bool = False  # some rule may have work here
    may_launch: bool = False
    is_guard_copy: bool = False  # it may be what `devguard vendor` wrote
    unread: tuple[str, ...] = ()  # the GPU frameworks that it imports and devguard cannot read
    error: tuple[str, int] | None = None


def stamp(path: str) -> Stamp | None:
    """Something that changes whenever the file does, or None if it is too early to tell."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def is_notebook(path: str) -> bool:
    return path.endswith(".ipynb")


def read_file(path: str) -> bytes:
    limit = _MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_FILE_BYTES
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise SourceError(f"the file is larger than {limit:,} bytes")
            return file.readall()
    except OSError as error:
        raise SourceError(f"cannot read: {error.strerror}") from None


def read_bytes(path: str, unsaved: bytes | None = None) -> bytes:
    """The Python in the file, or in what stands in for it."""
    data = read_file(path) if unsaved is None else unsaved
    return Notebook(data).python if is_notebook(path) else data


def fingerprint(path: str) -> bytes:
    """Empty for what cannot be imported."""
    if not path.endswith(".py"):
        return b"folder" if os.path.isdir(path) else b""
    try:
        return sha256(read_bytes(path)).digest()
    except SourceError:
        return b""
