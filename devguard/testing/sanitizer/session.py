"""The pytest hooks of `--devguard`.

What a test saw travels on its reports, so xdist's workers and a lone process take the same way.
"""

import dataclasses
import inspect
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch

from devguard.testing import blocks, hooks, scopes
from devguard.testing.errors import DeviceSafetyError, NothingCheckedError
from devguard.testing.sanitizer import assertions, dry, outcomes
from devguard.testing.sanitizer.callers import TestCode
from devguard.testing.sanitizer.recorder import Recorder
from devguard.testing.sanitizer.redirect import Redirect
from devguard.testing.sanitizer.table import Row, Table, plain

_COLOURS = {"fault": "red", "safe": "green", "verdict": "bold"}
Wrapper = Generator[None, Any, None]


class _Unfinished(pytest.skip.Exception):  # type: ignore[misc,name-defined]
    """Ends a test that this run cannot serve."""


class Session:
    def __init__(self, config: pytest.Config, is_dry: bool) -> None:
        self.config, self.is_dry = config, is_dry
        self.test_code = TestCode(config.rootpath, config.getini("python_files"))
        self.table = Table()
        self.report_path: Path | None = None
        self.unsettled = False  # a fault that no test was there to fail for
        self.collected: list[Row] = []

        patches = hooks.Patches()
        config.add_cleanup(patches.close)
        if is_dry:
            patches.enter_context(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""))
        self.devices = patches.enter_context(blocks.provided())
        if is_dry and self.devices.mode != "simulated":
            raise pytest.UsageError(
                "--devguard-dry hides the GPUs, but CUDA had started before it could. "
                'Set CUDA_VISIBLE_DEVICES="".'
            )
        if is_dry:
            dry.install(patches)
        # Tests that say "cuda:0" are then away from the current device as well.
        patches.enter_context(torch.cuda.device(self.devices.other))
        indices = self.devices.current.index, self.devices.other.index
        self.recorder = Recorder(indices, self.test_code)
        patches.enter_context(scopes.entered(self.recorder))
        Redirect(self.recorder).install(patches)
        for hook in hooks.START_PROCESSES if self.devices.mode != "real" else ():
            patches.wrap(hook, self._refuse_ranks)

    def pytest_configure(self, config: pytest.Config) -> None:
        name = getattr(config.option, "devguard_report", None)
        if name and not hasattr(config, "workerinput"):
            self.report_path = config.invocation_params.dir / name
            try:  # now, and not after an hour of tests; nor may an old report outlive a crash
                self.report_path.parent.mkdir(parents=True, exist_ok=True)
                self.report_path.write_text("")
            except OSError as error:
                raise pytest.UsageError(f"--devguard-report: {error}") from error

    def pytest_report_header(self) -> str:
        return (
            f"devguard: {self._mode()} mode, tests' tensors on {self.devices.current}, "
            f"{self.devices.other} current"
        )

    def _mode(self) -> str:
        return "dry" if self.is_dry else self.devices.mode

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        if module_path.name != "__init__.py":
            self.test_code.add(str(module_path))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        rows = self.recorder.take_rows(f"importing {report.nodeid}", None, is_xfail=False)
        # Every xdist worker collects everything.
        if getattr(self.config, "workerinput", {}).get("workerid", "gw0") == "gw0":
            self.collected += rows

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            _marker_of(item)  # refuse a misspelt one before anything runs
        for function in {getattr(item, "function", None) for item in session.items} - {None}:
            code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
            if code and not code.co_flags & inspect.CO_NESTED:  # not a library's decorator
                self.test_code.add(code.co_filename)  # a test can be inherited from elsewhere
        if self.is_dry:
            assertions.relax(self.test_code)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        if self.recorder.is_two_gpu_test:  # the one before was
            self.recorder.choose(self.recorder.tests_index)
        dry.counts.begin_test()
        with self._as_marked(**_marker_of(item)):
            yield

    @contextmanager
    def _as_marked(self, check: bool = True, peer_access: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            if not check:
                stack.enter_context(scopes.unchecked_on(self.recorder.tests_index))
            elif peer_access:
                stack.enter_context(mock.patch.object(self.recorder, "peer_access", True))
                blocks.connect(self.devices.current, self.devices.other)
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        with self.recorder.test_body():
            yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        raised = call.excinfo.value if call.excinfo else None
        if call.when == "setup" and raised is None:
            yield  # a fixture's faults fail the test, once that has added its own
            return
        if faults := self.recorder.unexpected():
            call.excinfo = outcomes.as_raised(faults, raised)
        report = (yield).get_result()
        is_xfail = hasattr(report, "wasxfail")
        if faults and not report.failed and not is_xfail:  # unittest has its own say
            report.outcome, report.longrepr = "failed", str(outcomes.summary(faults))
        is_fault = bool(faults) or (
            isinstance(raised, DeviceSafetyError) and not isinstance(raised, NothingCheckedError)
        )
        if isinstance(raised, _Unfinished) and not is_fault:
            outcomes.mark_unfinished(report, str(raised))
        elif self.is_dry and report.failed and not (is_fault or self._names_both_gpus(raised)):
            if call.excinfo:
                outcomes.mark_unfinished(report, outcomes.in_one_line(call.excinfo))
            else:  # a strict xfail, whose comparison was not made
                report.outcome, report.longrepr = "passed", None
        rows = self.recorder.take_rows(report.nodeid, raised, is_xfail)
        report.devguard_unsettled = any(row.faults for row in self.collected)
        report.devguard_rows = [dataclasses.asdict(row) for row in (*self.collected, *rows)]
        self.collected = []

    def _names_both_gpus(self, error: BaseException | None) -> bool:
        """As Python code does that finds its arguments apart. No skipped kernel explains that."""
        devices = self.devices.current, self.devices.other
        return error is not None and all(str(device) in str(error) for device in devices)

    def _refuse_ranks(
        self, start: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any
    ) -> Any:
        """One process for each GPU: those see the machine as it is, and would fail slowly."""
        if nprocs > 1 and scopes.innermost() is self.recorder:
            raise _Unfinished("it starts processes, which do not see the stand-in GPUs")
        return start(fn, args, nprocs, *rest, **options)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for fields in getattr(report, "devguard_rows", ()):
            self.table.add(Row(**fields))
        self.unsettled |= getattr(report, "devguard_unsettled", False)
        if reason := getattr(report, "devguard_unfinished", None):
            self.table.unfinished[report.nodeid] = reason

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if hasattr(report, "devguard_unfinished"):
            return "unfinished", "u", ("UNFINISHED", {"yellow": True})
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workerinput") or not self._ran_tests():
            return
        is_bad = self.unsettled or self.table.why_nothing_was_checked()
        if is_bad and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.report_path:
            self.table.write(self.report_path, mode=self._mode())

    def _ran_tests(self) -> bool:
        only_looks = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test")
        return not any(self.config.getoption(name, False) for name in only_looks)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._ran_tests():
            return
        terminalreporter.section(f"devguard: {self._mode()} mode")
        write = terminalreporter.write_line
        for test, reason in sorted(self.table.unfinished.items()):
            write(plain(f"unfinished  {test}  {reason}"), yellow=True)
        for line, verdict in self.table.lines(self.config.rootpath):
            write(line, **{_COLOURS.get(verdict, "yellow"): True})
        write(self.table.totals())
        if why := self.table.why_nothing_was_checked():
            write(f"FAILED: nothing was checked, because {why}.", red=True, bold=True)
        if self.unsettled:
            write("FAILED: there was a fault while the tests were imported.", red=True, bold=True)


def _marker_of(item: pytest.Item) -> dict[str, bool]:
    options: dict[str, bool] = {}
    for marker in reversed(list(item.iter_markers("devguard"))):  # the closest one last
        if marker.args or not marker.kwargs.keys() <= {"check", "peer_access"}:
            raise pytest.UsageError(
                f"{item.nodeid}: the devguard marker takes check=False or peer_access=True"
            )
        options.update(marker.kwargs)
    return options
