"""Tells test code from the library that it tests, and what the test has handed to that library."""

import enum
import fnmatch
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType, FunctionType, ModuleType

import torch

from devguard.testing.frames import user_frames
from devguard.testing.labels import HOST, index_of

_MOST_VALUES = 2000  # to look through, among one call's arguments
_ONE_GPU = re.compile(r"cuda:\d+")
_OPAQUE = (type, ModuleType, FunctionType, int, float, type(None))


class TestCode:
    """`filename in test_code`."""

    def __init__(self, root: Path, patterns: Sequence[str]) -> None:
        self._root, self._patterns = root, patterns
        self._known: dict[str, bool] = {}

    def add(self, filename: str) -> None:
        self._known[filename] = True

    def __contains__(self, filename: str) -> bool:
        if filename not in self._known:
            self._known[filename] = self._looks_like_it(Path(filename))
        return self._known[filename]

    def _looks_like_it(self, path: Path) -> bool:
        if path.name == "conftest.py" or path.name.startswith("<doctest "):
            return True
        if not path.is_relative_to(self._root):
            return False
        folders = path.relative_to(self._root).parts[:-1]
        if "site-packages" in folders:
            return False
        is_named_so = any(fnmatch.fnmatch(path.name, pattern) for pattern in self._patterns)
        return is_named_so or "test" in folders or "tests" in folders

    def library_frames(self) -> list[FrameType] | None:
        """The frames between here and the nearest test code, innermost first, if there is any."""
        frames: list[FrameType] = []
        for frame in user_frames():
            if frame.f_code.co_filename in self:
                return frames
            frames.append(frame)
        return None


def is_import(frames: Sequence[FrameType]) -> bool:
    return any(frame.f_code.co_name == "<module>" for frame in frames)


class Given(enum.Enum):
    """What a call's arguments say about devices."""

    A_PLACE = "a tensor on a GPU, or a device with an index"
    ANY_GPU = 'the name "cuda"'


def was_given(frame: FrameType, wanted: Given) -> bool:
    """Look through the arguments, and the containers and objects among them."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    pending = deque(values.get(name or "") for name in (*names, rest, keywords))
    seen: set[int] = set()
    while pending and len(seen) < _MOST_VALUES:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _meaning(value) is wanted:
            return True
        pending.extend(_parts(value))
    return bool(pending) and wanted is Given.A_PLACE  # in doubt, the library is judged


def _meaning(value: object) -> Given | None:
    # By type, since `isinstance` would wake a lazy proxy.
    if issubclass(type(value), torch.Tensor):
        return None if index_of(value) == HOST else Given.A_PLACE  # type: ignore[arg-type]
    if type(value) in (str, torch.device):
        if _ONE_GPU.fullmatch(str(value)):
            return Given.A_PLACE
        return Given.ANY_GPU if str(value) == "cuda" else None
    return None


def _parts(value: object) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, (*_OPAQUE, str, torch.Tensor)):
        return
    if isinstance(value, dict):
        yield from list(dict.values(value))[:_MOST_VALUES]
    elif isinstance(value, tuple | list | set | frozenset | deque):
        yield from list(value)[:_MOST_VALUES]
    for name in ("__dict__", *getattr(kind, "__slots__", ())):
        try:
            part = object.__getattribute__(value, name)
        except AttributeError:
            continue
        yield from list(part.values()) if name == "__dict__" else (part,)


def entry_of(frames: Sequence[FrameType]) -> FrameType:
    """The library function that the test called, past any decorator's wrapper."""
    plain = (f for f in reversed(frames) if not f.f_code.co_flags & inspect.CO_NESTED)
    return next(plain, frames[-1])


def is_internal(frame: FrameType) -> bool | None:
    """Whether its module keeps the function to itself. None if the module does not say."""
    name, names = frame.f_code.co_name, frame.f_globals
    if name not in names:  # a method
        return False
    package: Mapping[str, object] = vars(sys.modules.get(names.get("__package__") or "", sys))
    if package.get(name) is names[name] and package is not names:
        return False
    if "__all__" in names:
        return name not in names["__all__"]
    if name.startswith("_"):
        return True
    handed_on = (value for key, value in package.items() if names.get(key) is value)
    if package is not names and any(_module_of(v) == names["__name__"] for v in handed_on):
        return True
    return None


def _module_of(value: object) -> str | None:
    return value.__module__ if isinstance(value, type | FunctionType) else None
