"""A pytest plugin for `sanitizer.py`: keeps one parametrisation of each test, and logs outcomes."""

import json
import math
import os
import random

import pytest


def size(value):
    """The logarithm of the product of a parameter's whole numbers."""
    if isinstance(value, dict):
        return size(list(value.values()))
    if isinstance(value, tuple | list):
        return sum(map(size, value))
    if type(value) is int:
        return math.log(abs(value)) if value else 0.5  # an empty tensor launches nothing
    return 0


def is_skipped(item):
    conditions = (mark.args[0] for mark in item.iter_markers("skipif") if mark.args)
    return bool(item.get_closest_marker("skip")) or any(each is True for each in conditions)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    smallest = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        cost = is_skipped(item), round(size(parameters), 6)
        name = item.nodeid.partition("[")[0]
        if name not in smallest or cost < smallest[name][0]:
            smallest[name] = cost, item
    names = sorted(smallest)
    random.Random(0).shuffle(names)
    chosen = set(names[: int(os.environ["SANITIZER_SAMPLE"]) or None])
    items[:] = [item for name, (_, item) in smallest.items() if name in chosen]


def pytest_configure():
    if most := int(os.environ["SANITIZER_CONFIGS"]):  # compiling every candidate takes minutes
        from triton.runtime import Autotuner

        prune = Autotuner.prune_configs
        Autotuner.prune_configs = lambda *args: prune(*args)[:most]


def log(test, outcome, why, seconds):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["SANITIZER_LOG"], "a") as file:
            file.write(json.dumps([test, outcome, why, seconds]) + "\n")  # tests mock `print`


def reason(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else str(report.longrepr).strip().rpartition("\n")[2]


def pytest_collectreport(report):
    if report.failed:
        log(report.nodeid, "not collected", reason(report), 0)


def pytest_runtest_logreport(report):
    if report.passed and report.when != "call":
        return
    outcome, why = report.outcome, "" if report.passed else reason(report)
    if hasattr(report, "devguard_unfinished"):
        outcome, why = "unfinished", report.devguard_unfinished
    elif report.failed and "DeviceSafetyError" in why:
        outcome = "fault"
    log(report.nodeid, outcome, why[:300], report.duration)
