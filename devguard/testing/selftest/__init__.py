"""`devguard selftest`: shows that the guard and the checks work on the machine at hand."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton

from devguard.testing import DeviceSafetyError, assert_device_safe, two_devices
from devguard.testing.selftest import faults, fp8, peer_access

_MODES = {
    "real": "two GPUs",
    "phantom": "one GPU that answers to two names",
    "simulated": "no GPU; kernels run on Triton's interpreter",
}


class _Table:
    def __init__(self) -> None:
        self.checks = 0
        self.failures: list[str] = []

    def cell(self, name: str, wanted: str, check: Callable[..., str], *args: Any) -> str:
        try:
            found = check(*args)
        except Exception as error:  # one broken check should not hide the others
            found = f"{type(error).__name__}: {error}"
        self.checks += 1
        if found == wanted:
            return found
        self.failures.append(f"{name}: expected {wanted}, got {found}")
        return "FAILED"

    def row(self, name: str, *cells: str) -> None:
        print(f"{name:32}{''.join(f'{cell:16}' for cell in cells)}".rstrip(), flush=True)


def main() -> int:
    """Print the table of checks. Return 0 if all of them pass, else 1."""
    table = _Table()
    with two_devices() as devices:
        print(f"mode: {devices.mode} ({_MODES[devices.mode]})")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
        print(f"Triton {triton.__version__}")
        for section in (_faults, _placements, _fp8):
            print()
            section(table)
    print("", *table.failures, sep="\n")
    print(f"{table.checks - len(table.failures)} of {table.checks} checks passed")
    return 1 if table.failures else 0


def _faults(table: _Table) -> None:
    table.row("fault", "as it is", "guarded twin")
    for fault in faults.FAULTS:
        table.row(
            fault.name,
            table.cell(fault.name, "caught", _verdict, fault.faulty, fault.symptom),
            table.cell(f"{fault.name}, guarded", "right", _verdict, fault.fixed, fault.symptom),
        )


def _verdict(double: Callable[[torch.Tensor], torch.Tensor], symptom: str) -> str:
    x = torch.arange(faults.SIZE, dtype=torch.float32)
    try:
        result = assert_device_safe(double, x)
    except DeviceSafetyError as error:
        return "caught" if symptom in error.problem else str(error)
    return "right" if torch.equal(result.cpu(), 2 * x) else "wrong numbers"


def _placements(table: _Table) -> None:
    with two_devices(peer_access=True) as devices:
        pair = (devices.current, devices.other)
        table.row("peer access", *(f"to {device}" for device in pair))
        for device in pair:
            table.row(f"from {device}", *(_reaches(device, peer) for peer in pair))
    print()
    table.row("", "no peer access", "", "peer access, if any")
    table.row("kernel  source  destination", *("default stream", "side stream") * 2)
    for placement in peer_access.placements(*pair):
        label, cells = "  ".join(map(str, placement)), []
        for allowed, side_stream in itertools.product((False, True), repeat=2):
            with two_devices(peer_access=allowed) as devices:
                name = f"{label}, peer access {devices.peer_access}, side stream {side_stream}"
                wanted = peer_access.expected(placement, devices.peer_access)
                cells.append(table.cell(name, wanted, peer_access.outcome, placement, side_stream))
        table.row(label, *cells)


def _reaches(device: torch.device, peer: torch.device) -> str:
    if device == peer:
        return "-"
    return "yes" if torch.cuda.can_device_access_peer(device, peer) else "no"


def _fp8(table: _Table) -> None:
    if not fp8.is_supported():
        print("devguard.fp8: not checked, because this GPU has no FP8")
        return
    table.row("devguard.fp8", "on the other device")
    for name, check in fp8.CHECKS.items():
        table.row(name, table.cell(name, "right", _fp8_verdict, check))


def _fp8_verdict(check: Callable[[torch.device], fp8.Pairs]) -> str:
    with two_devices() as devices:  # leaving it checks that the current device is unchanged
        for result, wanted in check(devices.other):
            if result.device != devices.other:
                return f"a result on {result.device}"
            torch.testing.assert_close(result.cpu().float(), wanted.cpu().float())
    return "right"
