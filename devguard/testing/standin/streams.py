"""Streams and events for simulated devices, where all work is finished as soon as it is issued."""

import itertools
import time
from typing import Any

import torch

from devguard.testing.standin.current import CUDA_TYPE, index_for

_side_stream_ids = itertools.count(1)


class _Finished:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event(_Finished):
    def __init__(self, *options: bool, **named_options: bool) -> None:
        self.time = 0.0

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.time - self.time)


class Stream(_Finished):
    device_type = CUDA_TYPE

    def __init__(self, device: Any = None, priority: int = 0, **existing: int) -> None:
        if existing:
            self.stream_id, self.device_index = existing["stream_id"], existing["device_index"]
        else:
            self.stream_id, self.device_index = next(_side_stream_ids), index_for(device)
        self.device, self.priority = torch.device("cuda", self.device_index), priority

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"<simulated stream {self.stream_id} of {self.device}>"

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass
