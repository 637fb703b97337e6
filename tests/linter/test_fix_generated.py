"""Generated programs do the same after `--fix`, and no wrong launch is left without a finding.

For other programs:

    python tests/linter/test_fix_generated.py [SEED [COUNT [FOLDER]]]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpu_model
import pytest
from gpu_model import PLACEMENTS, Placement
from linter_support import COMMAND
from programs import programs
from test_generated import reported, runs

SEED, COUNT = 0, 60
STYLES = {"inline": "", "decorator": '[project]\ndependencies = ["triton-devguard"]\n'}
EVERYWHERE = [*PLACEMENTS, Placement(-1, 3)]  # also with every argument on the host


class Tally(NamedTuple):
    faults: list
    wrong: int  # launches, before the fix
    left: int


def write_programs(root, seed, count, style):
    """Each program with all its runs."""
    written = []
    for program in programs(seed, is_odd=True):
        if style == "inline" and any("devguard" in each for each in program.files.values()):
            continue
        try:
            written.append((program, list(runs(program, EVERYWHERE))))
        except gpu_model.TooManyRuns:
            continue
        for path, source in program.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(source)
        if len(written) == count:
            break
    (root / "pyproject.toml").write_text(STYLES[style])
    return written


def effect(placement, outcome, is_exact):
    """A fix may move an output that was made on the current GPU, if that was the wrong one."""
    is_exact = is_exact and placement.tensors in (placement.current, -1)
    result = outcome.result if is_exact else re.sub(r"Tensor\(\d\)", "a GPU's", outcome.result)
    return outcome.decisions, [each.number for each in outcome.launches], result


def wrong_in(every):
    return {launch for *_, outcome in every for launch in outcome.launches if launch.is_wrong}


def unreported(wrong, findings):
    launches, allocations = findings
    return [each for each in wrong if each.site not in launches and not each.strays & allocations]


def fix_and_compare(root, seed, count, style):
    written = write_programs(root, seed, count, style)
    findings = reported(root)
    done = subprocess.run([*COMMAND, "--fix", "--no-cache"], cwd=root, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    findings_left, faults, wrong, left = reported(root), set(), 0, 0
    for program, before in written:
        fixed = program._replace(files={path: (root / path).read_text() for path in program.files})
        after = before if fixed == program else list(runs(fixed, EVERYWHERE))
        for (entry, placement, old), (*_, new) in zip(before, after, strict=False):
            is_exact = not any(each.is_wrong for each in old.launches)
            # A guard may undo a switch that a callee leaves behind, but must leave none itself.
            is_back = new.current in (old.current, placement.current)
            if not is_back or effect(placement, old, is_exact) != effect(placement, new, is_exact):
                faults.add(f"{entry}, {placement}: {old} became {new}")
                break
        was, still = wrong_in(before), wrong_in(after)
        numbers = {each.number for each in was}
        missed = {each.number for each in unreported(was, findings)}  # `test_generated` has those
        faults |= {f"{each.site}: it was right" for each in still if each.number not in numbers}
        hidden = [each for each in unreported(still, findings_left) if each.number not in missed]
        faults |= {f"{each.site}: still wrong, and no longer reported" for each in hidden}
        wrong, left = wrong + len(numbers), left + len({each.number for each in still})
    return Tally(sorted(faults), wrong, left)


@pytest.mark.parametrize("style", STYLES)
def test_a_fix_changes_nothing_but_the_device(tmp_path, style):
    faults, wrong, left = fix_and_compare(tmp_path.resolve(), SEED, COUNT, style)
    assert not faults, "\n".join(faults)
    assert wrong - left > COUNT / 2


def main(seed=SEED, count=COUNT, folder=None):
    status = 0
    for style in STYLES:
        root = Path(folder or tempfile.mkdtemp(prefix="generated-")).resolve() / style
        root.mkdir(parents=True)
        faults, wrong, left = fix_and_compare(root, seed, int(count), style)
        print(*faults, sep="\n")
        print(f"{root}: {len(faults)} faults; {wrong - left} of {wrong} wrong launches put right")
        status |= bool(faults)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
