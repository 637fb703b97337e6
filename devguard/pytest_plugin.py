"""The `two_devices` fixture and `pytest --devguard`.

pytest loads this in every project that has devguard installed, so it imports torch only on use.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from devguard.testing import Devices

_SESSION_DEVICES: pytest.StashKey[Devices] = pytest.StashKey()
_USES_FIXTURE: pytest.StashKey[bool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("devguard").addoption(
        "--devguard",
        action="store_true",
        help='run every test with its device="cuda" tensors on a GPU that is not the current one',
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before the project is imported: modules often count the GPUs once, or skip without one.
    if early_config.known_args_namespace.devguard:
        _start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    # The hook above is not called for a plugin that a conftest.py loads.
    if config.getoption("devguard") and _SESSION_DEVICES not in config.stash:
        _start(config)


def _start(config: pytest.Config) -> None:
    try:
        from devguard.testing.redirect import tests_on_other_device
    except ModuleNotFoundError as error:
        raise pytest.UsageError(f"--devguard: {error}") from error
    is_test_file = functools.cache(functools.partial(_is_test_file, config))
    session = ExitStack()
    config.add_cleanup(session.close)
    config.stash[_SESSION_DEVICES] = session.enter_context(tests_on_other_device(is_test_file))


def _is_test_file(config: pytest.Config, filename: str) -> bool:
    path = Path(filename)
    patterns = ("conftest.py", *config.getini("python_files"))
    if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
        return True
    inside = path.is_relative_to(config.rootpath)
    return inside and not {"test", "tests"}.isdisjoint(path.relative_to(config.rootpath).parts)


def pytest_report_header(config: pytest.Config) -> str | None:
    devices = config.stash.get(_SESSION_DEVICES, None)
    if devices is None:
        return None
    return (
        f"devguard: {devices.mode} mode, tests' tensors on {devices.other}, "
        f"{devices.current} current"
    )


@pytest.fixture
def two_devices(request: pytest.FixtureRequest) -> Iterator[Devices]:
    """The test runs inside `devguard.testing.two_devices()`."""
    from devguard import testing

    request.node.stash[_USES_FIXTURE] = True
    with testing.two_devices() as devices:
        yield devices


# The old style of wrapper, because pytest 7 must be able to load this module too.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """Check the test's body by itself, so that a fault fails the test and not its teardown."""
    if _SESSION_DEVICES not in item.config.stash and _USES_FIXTURE not in item.stash:
        yield
        return
    from devguard.testing.blocks import checked_again

    outcome = None
    try:
        with checked_again():
            outcome = yield
            outcome.get_result()
    except BaseException as error:
        if outcome is None:
            raise
        outcome.force_exception(error)
