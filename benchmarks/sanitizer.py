"""Runs another project's own tests, one parametrisation of each, under `pytest --devguard`.

    python benchmarks/sanitizer.py SUITE CHECKOUT OUT [--mode M] [--unguard] [PYTEST OPTIONS]

CHECKOUT is a clone of the project. OUT gets the outcome of each test, the report and pytest's
output. `--unguard` runs a copy whose guards do nothing. It needs pytest-timeout, and what the
project's tests import.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent


class Suite(NamedTuple):
    package: str
    tests: str
    options: str = ""  # for pytest
    extension: str = ""  # a compiled module that the package imports and these tests never call


SUITES = {
    "liger": Suite("src/liger_kernel", "test", "--ignore=test/convergence"),
    "fla": Suite(
        "fla", "tests", "--import-mode=importlib --ignore=tests/test_split_package_release.py"
    ),
    "mamba": Suite("mamba_ssm", "tests"),
    "flash-attention": Suite(
        "flash_attn",
        "tests/test_rotary.py tests/ops/triton/test_layer_norm.py",
        extension="flash_attn_2_cuda",
    ),
    "flaggems": Suite("src/flag_gems", "tests", "--quick"),
}
FLAGS = {"plain": [], "devguard": ["--devguard"], "dry": ["--devguard-dry"]}
GUARD = re.compile(
    r"((?:torch_device_fn|device_torch_lib|torch\.cuda)\.(?:device|_DeviceGuard)\()(?:device=)?"
)


def without_guards(checkout, suite, out):
    copy = shutil.copytree(checkout, out / "unguarded", ignore=shutil.ignore_patterns(".git"))
    for path in (copy / suite.package).rglob("*.py"):
        path.write_text(GUARD.sub(r"\1-1 if True else ", path.read_text()))
    return copy


def run(suite, checkout, out, options, more):
    if suite.extension:
        (out / f"{suite.extension}.py").touch()
    folders = [(checkout / suite.package).parent, HERE, HERE.parent, out]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), *map(str, folders)]),
        "SANITIZER_LOG": str(out / "tests.jsonl"),
        "SANITIZER_SAMPLE": str(options.sample),
        "SANITIZER_CONFIGS": str(options.configs),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "GEMS_VENDOR": "nvidia",  # FlagGems would ask nvidia-smi
    }
    plugins = ("devguard.pytest_plugin", "sanitizer_plugin", "pytest_timeout", "no:cacheprovider")
    command = [sys.executable, "-m", "pytest", *(f"-p{name}" for name in plugins)]
    command += [*FLAGS[options.mode], *(options.tests or suite.tests.split())]
    command += [*suite.options.split(), *more]
    command += [f"--timeout={options.timeout}", "--continue-on-collection-errors", "--tb=short"]
    if options.mode != "plain":
        command.append(f"--devguard-report={out / 'report.json'}")
    with (out / "output.txt").open("w") as output:
        done = subprocess.run(command, cwd=checkout, env=environment, stdout=output, stderr=output)
    if done.returncode not in (0, 1):
        sys.exit(f"pytest stopped early, with status {done.returncode}: see {output.name}")


def summarise(out):
    entries = [json.loads(line) for line in (out / "tests.jsonl").read_text().splitlines()]
    # A test whose teardown fails has a second entry.
    tests = {entry[0]: entry for entry in reversed(entries)}.values()
    print("tests:", dict(Counter(outcome for _, outcome, _, _ in tests)))
    print(f"{sum(seconds for *_, seconds in tests):.1f} s in tests' bodies")
    troubles = Counter(
        (outcome, re.sub(r"\d+", "N", why.partition("\n")[0])[:110])
        for _, outcome, why, _ in tests
        if outcome in ("failed", "unfinished", "not collected")
    )
    for (outcome, why), count in troubles.most_common():
        print(f"{count:5} {outcome}: {why}")
    if (report := out / "report.json").exists():
        sites = json.loads(report.read_text())["sites"]
        print("sites:", dict(Counter(map(verdict, sites))))


def verdict(site):
    if site["verdict"] == "safe" and site["in_backward"] == site["tested"]:
        return "safe, only in backward"
    return "fault, in a helper" if site["helper"] else site["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mode", choices=FLAGS, default="dry")
    parser.add_argument("--unguard", action="store_true")
    parser.add_argument("--tests", nargs="+", help="in place of the whole suite")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="N tests, by seed 0")
    parser.add_argument("--configs", type=int, default=0, metavar="N", help="autotune N at most")
    parser.add_argument("--timeout", type=int, default=60, help="seconds for each test")
    options, more = parser.parse_known_args()
    suite, checkout, out = SUITES[options.suite], options.checkout.resolve(), options.out.resolve()
    out.mkdir(parents=True)
    if options.unguard:
        checkout = without_guards(checkout, suite, out)
    (out / "tests.jsonl").touch()
    started = time.perf_counter()
    run(suite, checkout, out, options, more)
    print(f"{options.suite}, {options.mode}: {time.perf_counter() - started:.1f} s")
    summarise(out)


if __name__ == "__main__":
    main()
