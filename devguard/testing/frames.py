"""Finds the user's code on the call stack, among torch, Triton and these checks."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
import triton

_HERE = os.path.dirname(__file__)
_SELFTEST = os.path.join(_HERE, "selftest", "")
TORCH = tuple(os.path.join(folder, "") for folder in torch.__path__)
_TRITONS_RUNTIME = os.path.join(os.path.dirname(triton.runtime.__file__), "")
_MACHINERY = (
    os.path.join(_HERE, ""),
    os.path.join(os.path.dirname(_HERE), "runtime", ""),
    *TORCH,
    *(os.path.join(folder, "") for folder in triton.__path__),
    contextlib.__file__,
)


class Site(NamedTuple):
    filename: str = "<unknown>"
    line: int = 0
    function: str = ""
    module: str = ""

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        code = frame.f_code
        module = frame.f_globals.get("__name__", "")
        return cls(code.co_filename, frame.f_lineno, code.co_name, module)


@functools.cache
def is_user_file(filename: str) -> bool:
    return filename.startswith(_SELFTEST) or not filename.startswith(_MACHINERY)


def user_frames() -> Iterator[FrameType]:
    """The stack from the innermost call outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def user_site() -> Site:
    sites = (frame for frame in user_frames() if not (_is_tuner(frame) or _wraps_run(frame)))
    return next(map(Site.of, sites), Site())


def _wraps_run(frame: FrameType) -> bool:
    """After `kernel.run = wrapper`, Triton calls the wrapper on its way from `kernel[grid]`."""
    caller = frame.f_back
    if caller is None or not frame.f_code.co_flags & inspect.CO_VARKEYWORDS:
        return False
    return caller.f_code.co_filename.startswith(_TRITONS_RUNTIME) or _is_tuner(caller)


def _is_tuner(frame: FrameType) -> bool:
    """A library's own kind of autotuner is on the way to the launch, but is not the launch."""
    code = frame.f_code
    # Reading `f_locals` is slow, so the code is asked first.
    has_self = "self" in code.co_varnames[:1] or "self" in code.co_freevars
    return has_self and isinstance(frame.f_locals.get("self"), triton.runtime.KernelInterface)
