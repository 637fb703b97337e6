"""The error that the checks raise, and the line of the user's code that it blames."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from types import FrameType

import torch
import triton

_HERE = os.path.dirname(__file__)
_SELFTEST = os.path.join(_HERE, "selftest", "")
_MACHINERY = (
    os.path.join(_HERE, ""),
    os.path.join(os.path.dirname(_HERE), "runtime", ""),
    *(os.path.join(folder, "") for folder in (*torch.__path__, *triton.__path__)),
    contextlib.__file__,
)

Site = tuple[str, int]


class DeviceSafetyError(AssertionError):
    """Code did something that fails, or races, on a machine with several GPUs."""

    def __init__(self, problem: str, filename: str = "<unknown>", lineno: int = 0) -> None:
        super().__init__(problem, filename, lineno)
        self.problem, self.filename, self.lineno = problem, filename, lineno

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.problem}"


def user_frames() -> Iterator[FrameType]:
    """The stack from the innermost call outwards, without torch, Triton and these checks."""
    frame = inspect.currentframe()
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_SELFTEST) or not filename.startswith(_MACHINERY):
            yield frame
        frame = frame.f_back


def user_site() -> Site:
    for frame in user_frames():
        # A library's own kind of autotuner is on the way to the launch, but is not the launch.
        if not isinstance(frame.f_locals.get("self"), triton.runtime.KernelInterface):
            return frame.f_code.co_filename, frame.f_lineno
    return "<unknown>", 0


def was_swallowed(error: DeviceSafetyError, opener: FrameType | None) -> bool:
    """Whether `error` ended in a library's `except Exception`, not in a test that expected it."""
    if error.__traceback__ is None:  # unittest's assertRaises removes it
        return False
    catcher = error.__traceback__.tb_frame
    package = catcher.f_globals.get("__name__", "").partition(".")[0]
    return not (
        catcher is opener
        or DeviceSafetyError.__name__ in catcher.f_code.co_names
        or package in ("_pytest", "pluggy", "unittest")
    )
