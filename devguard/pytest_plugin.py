"""The `two_devices` fixture and the options of `pytest --devguard`.

pytest loads this in every project that has devguard installed. So it imports torch only on use,
and until then needs nothing that pytest 6 lacks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from devguard.testing import Devices

_SESSION = "devguard-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devguard")
    group.addoption(
        "--devguard",
        action="store_true",
        help='run every test with its device="cuda" tensors on a GPU that is not the current one',
    )
    group.addoption(
        "--devguard-dry",
        action="store_true",
        help="the same with no GPU and no kernel bodies: tests are judged by device faults alone",
    )
    group.addoption(
        "--devguard-report",
        metavar="FILE",
        help="write the table of launch sites as JSON; implies --devguard",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before the project is imported: modules often count the GPUs once, or skip without one.
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "devguard(check=True, peer_access=False): under --devguard, leave the test unchecked, "
        "or let its launches take tensors from both devices",
    )
    # The hook above is not called for a plugin that a conftest.py loads.
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    is_wanted = options.devguard or options.devguard_dry or options.devguard_report
    if not is_wanted or config.pluginmanager.has_plugin(_SESSION):
        return
    if not hasattr(pytest, "CallInfo"):
        raise pytest.UsageError(f"--devguard needs pytest 7, and this is {pytest.__version__}")
    try:
        from devguard.testing.sanitizer.session import Session

        config.pluginmanager.register(Session(config, options.devguard_dry), _SESSION)
    except (ModuleNotFoundError, RuntimeError) as error:
        raise pytest.UsageError(f"--devguard: {error}") from error


@pytest.fixture
def two_devices(request: pytest.FixtureRequest) -> Iterator[Devices]:
    """The test runs inside `devguard.testing.two_devices()`."""
    from devguard.testing import blocks

    test = request.node
    marker = test.get_closest_marker("devguard")
    peer_access = bool(marker and marker.kwargs.get("peer_access"))
    run = test.runtest

    # The body is checked by itself, so that a fault fails the test and not its teardown.
    def run_checked() -> None:
        __tracebackhide__ = True
        with blocks.checked_again():
            run()

    test.runtest = run_checked
    with blocks.two_devices(peer_access=peer_access) as devices:
        yield devices
    del test.runtest
