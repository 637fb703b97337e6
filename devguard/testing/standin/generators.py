"""Random generators of simulated GPUs.

Kernels read a generator's state as Philox's seed and offset. torch's own operators draw from a
host generator, whose state is remembered for each offset that was read.
"""

from typing import Any

import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.labels import unobserved
from devguard.testing.standin import current

_Real = torch.Generator
_PHILOX_STEP = 4
_REMEMBERED = 1024


def install(patches: hooks.Patches) -> None:
    defaults = [_OnGpu.of(index, torch.default_generator) for index in range(current.COUNT)]
    patches.set(torch.cuda, "default_generators", tuple(defaults))
    patches.set(torch, "Generator", _Generator)


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Real)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _Real(device)
        return _OnGpu.of(current.index_for(device), None)


class _OnGpu(_Real):
    _index: int
    _shared: torch.Generator | None  # the host's default generator, for a default one
    _offset: int
    _states: dict[tuple[int, int], Tensor]

    @classmethod
    def of(cls, index: int, shared: torch.Generator | None) -> "_OnGpu":
        self = cls()
        self._index, self._shared, self._offset, self._states = index, shared, 0, {}
        return self

    @property
    def _host(self) -> torch.Generator:
        return self if self._shared is None else self._shared

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._index)

    def manual_seed(self, seed: int) -> "_OnGpu":
        _Real.manual_seed(self._host, seed)
        self._offset = 0
        self._states.clear()
        return self

    def initial_seed(self) -> int:
        return _Real.initial_seed(self._host)

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "_OnGpu":
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        with unobserved():
            state, seed = _Real.get_state(self._host), self.initial_seed()
            while not torch.equal(self._states.setdefault((seed, self._offset), state), state):
                self._offset += _PHILOX_STEP  # numbers were drawn since this offset was read
            if len(self._states) > _REMEMBERED:
                del self._states[next(iter(self._states))]
            return torch.tensor([seed, self._offset], dtype=torch.uint64).view(torch.uint8)

    def set_state(self, new_state: Tensor) -> "_OnGpu":
        with unobserved():
            seed, self._offset = new_state.view(torch.uint64).tolist()
            if (seed, self._offset) in self._states:
                _Real.set_state(self._host, self._states[seed, self._offset])
            elif seed != self.initial_seed():
                _Real.manual_seed(self._host, seed)
        return self
