"""One launch for each placement of kernel, source and destination."""

import itertools
from typing import NamedTuple

import torch

from devguard import device_context
from devguard.testing import DeviceSafetyError
from devguard.testing.selftest.faults import ONE_PROGRAM, SIZE, double_kernel


class Placement(NamedTuple):
    kernel: torch.device
    source: torch.device
    destination: torch.device


def placements(*devices: torch.device) -> list[Placement]:
    return [Placement(*triple) for triple in itertools.product(devices, repeat=3)]


def expected(placement: Placement, peer_access: bool) -> str:
    remote = [device != placement.kernel for device in (placement.source, placement.destination)]
    return "refused" if all(remote) or (any(remote) and not peer_access) else "right"


def outcome(placement: Placement, side_stream: bool) -> str:
    source = torch.arange(SIZE, dtype=torch.float32, device=placement.source)
    destination = torch.zeros(SIZE, device=placement.destination)
    with device_context(placement.kernel):
        stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
        # Streams of different devices are not ordered unless they are told to be.
        for tensor in (source, destination):
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
        try:
            with torch.cuda.stream(stream):
                double_kernel[ONE_PROGRAM](source, destination, SIZE)
        except DeviceSafetyError:
            return "refused"
    stream.synchronize()
    return "right" if torch.equal(destination.cpu(), 2 * source.cpu()) else "wrong numbers"
