"""Keeps each file's facts between runs. A missing, stale or damaged cache is simply not used.

It lives outside the checkout, and loading it can build nothing but devguard's own fact classes.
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

from devguard.analysis.syntax import facts, outline, references, sketch, source
from devguard.analysis.syntax.seeds import Seeds
from devguard.packs import RULES_FOLDER

Stamp = tuple[int, int, int, int]
_SETTLED_NS = 2 * 10**9  # a file this new may change again without its times changing
_KEPT_SECONDS = 30 * 24 * 3600


class Record(NamedTuple):
    stamp: Stamp | None
    digest: bytes = b""
    words: str = ""
    seeds: Seeds | None = None
    error: tuple[str, int] | None = None
    facts: bytes = b""


_PLAIN_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (
        *(facts.Term, *facts.Term.__subclasses__()),
        *(facts.Scope, facts.Store, facts.Test, facts.Where),
        *(outline.Import, outline.Outline, outline.Unit),
        *(sketch.Chain, sketch.Mention, sketch.Sketch),
        *(references.Reference, Seeds, source.Span, Record),
    )
}


class _FactUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLAIN_CLASSES:
            raise pickle.UnpicklingError(f"{module}.{name} is not a fact")
        return _PLAIN_CLASSES[module, name]


def dump_facts(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


def load_facts(data: bytes) -> Any:
    return _FactUnpickler(io.BytesIO(data)).load()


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
def _code_digest() -> bytes:
    """Changes with the code and the packs, so that no other version's facts are trusted."""
    analysis = Path(__file__).with_name("analysis")
    files = [*analysis.glob("syntax/*.py"), analysis / "module.py", *RULES_FOLDER.glob("*.toml")]
    code = b"".join(file.read_bytes() for file in sorted([*files, Path(__file__)]))
    return sha256(code + sys.version.encode()).digest()


class Cache:
    """The records of one package, in one file."""

    def __init__(self, folder: Path, package: str, settings: object) -> None:
        self._path = folder / f"{sha256(os.fsencode(package)).hexdigest()[:32]}.facts"
        self._key = sha256(_code_digest() + ascii(settings).encode()).digest()

    def _header(self, body: bytes) -> bytes:
        return self._key + zlib.crc32(body).to_bytes(4, "big")

    def load(self) -> dict[str, Record]:
        with suppress(OSError, pickle.UnpicklingError), self._path.open("rb") as file:
            header, body = file.read(len(self._key) + 4), file.read()
            if header == self._header(body):
                return dict(load_facts(body))
        return {}

    def save(self, records: dict[str, Record]) -> None:
        body, folder = dump_facts(records), self._path.parent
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
