"""The linter agrees with what generated programs do when they run on a model of several GPUs.

For other programs, with each disagreement's place:

    python tests/linter/test_generated.py [SEED [COUNT [FOLDER]]]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpu_model
import pytest
from gpu_model import Site, Tensor
from programs import Entry, Program, programs

SEED, COUNT = 0, 400
FALSE_AT_MOST = 0.02
ARGUMENTS = {
    "tensor": lambda placement: Tensor(placement.tensors),
    "elsewhere": lambda placement: Tensor(gpu_model.ELSEWHERE),
}
EXPECTED_ERRORS = {"raised RuntimeError()", "raised Interrupt()"}


def runs(program, placements=gpu_model.PLACEMENTS):
    """Each entry point's outcomes, in every placement and under all decisions."""
    modules = gpu_model.load(program.files)
    for entry, placement in itertools.product(program.entries, placements):
        function = getattr(modules[entry.module], entry.function)
        arguments = [ARGUMENTS[kind](placement) for kind in entry.arguments]
        for outcome in gpu_model.outcomes(function, arguments, placement.current):
            yield entry, placement, outcome


class Truth(NamedTuple):
    right: set  # the launches that never go wrong
    wrong: dict  # {(a launch, where its stray tensors were made): a run that shows it}


def truth_of(program):
    launched, wrong = set(), {}
    for entry, placement, outcome in runs(program):
        if outcome.result.startswith("raised"):
            assert outcome.result in EXPECTED_ERRORS, (outcome.result, program.files)
        for launch in outcome.launches:
            launched.add(launch.site)
            if launch.is_wrong and (launch.site, launch.strays) not in wrong:
                how = f"{entry.function}, {placement}, decisions {list(outcome.decisions)}"
                wrong[launch.site, launch.strays] = how
    return Truth(launched - {site for site, _ in wrong}, wrong)


def write_programs(root, seed, count):
    """Writes `count` programs that are small enough to run in every way, and runs them."""
    truth = Truth(set(), {})
    for program in programs(seed):
        try:
            right, wrong = truth_of(program)
        except gpu_model.TooManyRuns:
            continue
        truth.right.update(right)
        truth.wrong.update(wrong)
        for path, source in program.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(source)
        if not (count := count - 1):
            break
    (root / "pyproject.toml").touch()
    return truth


def reported(root):
    """The sites of the linter's findings about launches, and of those about allocations."""
    command = [sys.executable, "-m", "devguard", "check", "--no-cache", "--output-format", "json"]
    done = subprocess.run([*command, "."], cwd=root, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    findings = json.loads(done.stdout)

    def sites(*codes):
        return {
            Site(Path(os.path.relpath(root / f["filename"], root)).as_posix(), f["location"]["row"])
            for f in findings
            if f["code"] in codes
        }

    return sites("DG001", "DG002"), sites("DG004")


class Comparison(NamedTuple):
    missed: list
    false: list
    wrong: int
    right: int


def compare(root, seed, count):
    right, wrong = write_programs(root, seed, count)
    launches, allocations = reported(root)
    # No guard can put right a launch on two GPUs' tensors, so a stray's allocation will do.
    missed = {
        site: how
        for (site, strays), how in wrong.items()
        if site not in launches and not strays & allocations
    }
    wrong_sites = {site for site, _ in wrong}
    return Comparison(
        [f"{root / path}:{row}: missed ({how})" for (path, row), how in sorted(missed.items())],
        # This also counts findings on lines that launch nothing.
        [f"{root / path}:{row}: false" for path, row in sorted(launches - wrong_sites)],
        len(wrong_sites),
        len(right),
    )


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return compare(tmp_path_factory.mktemp("generated").resolve(), SEED, COUNT)


def test_there_are_many_launches_of_both_kinds(comparison):
    assert min(comparison.wrong, comparison.right) > COUNT


def test_no_wrong_launch_is_missed(comparison):
    assert not comparison.missed, "\n".join(comparison.missed)


def test_few_right_launches_are_reported(comparison):
    assert len(comparison.false) <= FALSE_AT_MOST * comparison.right, "\n".join(comparison.false)


KNOWN = """\
import outside, threading, torch, triton
kernel = triton.jit(None)
def entry(x):
    try:
        with torch.cuda.device(x.device):
            kernel[(1,)](x)  # right
            for _ in outside.items():
                kernel[(2,)](x)  # wrong, the second time
                torch.cuda.set_device(0)
    except RuntimeError:
        kernel[(3,)](x)  # wrong
    kernel[(4,)](x.cuda())  # right
    with torch.cuda.device(x.device):
        threading.Thread(target=lambda: kernel[(5,)](x)).start()  # wrong
"""


def test_the_model_knows_right_from_wrong():
    right, wrong = truth_of(Program({"known.py": KNOWN}, [Entry("known", "entry", ("tensor",))]))
    assert sorted(site.row for site in right) == [6, 12]
    assert sorted(site.row for site, _ in wrong) == [8, 11, 14]


def main(seed=SEED, count=COUNT, folder=None):
    root = Path(folder or tempfile.mkdtemp(prefix="generated-")).resolve()
    if root.exists() and any(root.iterdir()):
        sys.exit(f"{root} is not empty")
    missed, false, wrong, right = compare(root, seed, int(count))
    print(*missed, *false, sep="\n")
    print(f"{len(missed)} of {wrong} wrong launches missed")
    print(f"{len(false)} false findings, {len(false) / right:.1%} of {right} right launches")
    return bool(missed) or len(false) > FALSE_AT_MOST * right


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
