"""Says in pytest's terms that a test had faults, or could not finish."""

import traceback
from collections import Counter
from typing import Any

import pytest

from devguard.testing.errors import DeviceSafetyError
from devguard.testing.frames import Site, is_user_file
from devguard.testing.sanitizer.table import Row


def summary(faults: list[DeviceSafetyError]) -> DeviceSafetyError:
    """One error that names each site once."""
    counts = Counter(map(str, faults))
    first, *others = (text + (f" ({n} times)" if n > 1 else "") for text, n in counts.items())
    problem = first.removeprefix(f"{faults[0].filename}:{faults[0].lineno}: ")
    return DeviceSafetyError.at(faults[0].site, "\n".join([problem, *others]))


def as_raised(faults: list[DeviceSafetyError], cause: BaseException | None) -> Any:
    __tracebackhide__ = True
    error = summary(faults)
    # Raised as if by the faulty line, which pytest then shows.
    code = compile("raise error from cause", error.filename, "exec")
    code = code.replace(co_name=error.site.function, co_firstlineno=max(error.lineno, 1))
    try:
        exec(code, {"error": error, "cause": cause})
    except DeviceSafetyError:
        return pytest.ExceptionInfo.from_current()


def in_one_line(raised: pytest.ExceptionInfo[BaseException]) -> str:
    text = raised.exconly().strip().partition("\n")[0][:200]
    for frame, line in reversed(list(traceback.walk_tb(raised.tb))):
        site = Site.of(frame)
        if is_user_file(site.filename) and not site.module.startswith("_pytest."):
            return f"{text} ({Row.at(site).import_path}:{line})"
    return text


def mark_unfinished(report: Any, reason: str) -> None:
    report.outcome, report.devguard_unfinished = "skipped", reason
    report.longrepr = (report.location[0], (report.location[1] or 0) + 1, f"unfinished: {reason}")
