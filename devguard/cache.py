"""Keeps what is known of a package between runs. A missing, stale or damaged cache is not used.

It lives outside the checkout, and loading it can build nothing but devguard's own plain records.
"""

import io
import os
import pickle
import sys
import time
import zlib
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from devguard import findings, summary
from devguard.analysis.syntax.seeds import Hits, Words
from devguard.analysis.syntax.source import Span
from devguard.packs import RULES_FOLDER

Stamp = tuple[int, int, int, int]
_SETTLED_NS = 2 * 10**9  # a file this new may change again without its times changing
_KEPT_SECONDS = 30 * 24 * 3600


class Record(NamedTuple):
    """What a search of one file's text found."""

    stamp: Stamp | None
    digest: bytes = b""
    size: int = 0
    words: Words = Words()
    hits: Hits | None = None
    error: tuple[str, int] | None = None


class Knowledge(NamedTuple):
    records: dict[str, Record]  # by path
    answers: dict[tuple[Any, ...], tuple[Any, int]]  # by question, each with the mask of its inputs
    outside: dict[str, bytes]  # a fingerprint of each path outside the package that was looked at


_PLAIN_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (
        *(Knowledge, Record, Hits, Span, Words, findings.Finding, findings.Fix),
        *(findings.FunctionId, summary.Carriers, summary.Edge, summary.Effect, summary.FileSummary),
        *(summary.Helper, summary.Kind, summary.LaunchSummary, summary.Node),
    )
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLAIN_CLASSES:
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in the cache")
        return _PLAIN_CLASSES[module, name]


def stamp(path: str) -> Stamp | None:
    """Something that changes whenever the file does, or None if it is too early to tell."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DEVGUARD_CACHE_DIR") or Path(home, "devguard"))


@cache
def code_digest() -> bytes:
    """Changes with the linter's code and its packs, so that no other version is trusted."""
    here = Path(__file__).parent
    patterns = ("*.py", "analysis/**/*.py", "checks/*.py", "fix/*.py")
    files = [*(file for each in patterns for file in here.glob(each)), *RULES_FOLDER.glob("*.toml")]
    return sha256(b"".join(map(Path.read_bytes, sorted(files))) + sys.version.encode()).digest()


class Cache:
    """The file for one package."""

    def __init__(self, folder: Path, package: str, settings: object) -> None:
        self._path = folder / f"{sha256(os.fsencode(package)).hexdigest()[:32]}.facts"
        self._key = sha256(code_digest() + ascii(settings).encode()).digest()

    def _header(self, body: bytes) -> bytes:
        return self._key + zlib.crc32(body).to_bytes(4, "big")

    def load(self) -> Knowledge | None:
        with suppress(OSError, pickle.UnpicklingError), self._path.open("rb") as file:
            header, body = file.read(len(self._key) + 4), file.read()
            if header == self._header(body):
                return Knowledge(*_PlainUnpickler(io.BytesIO(body)).load())
        return None

    def save(self, knowledge: Knowledge) -> None:
        body, folder = pickle.dumps(knowledge), self._path.parent
        draft = self._path.with_suffix(f".{os.getpid()}.facts")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                with draft.open("wb") as file:
                    file.writelines([self._header(body), body])
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
            for old in folder.glob("*.facts"):
                if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                    old.unlink()
