"""Fake tensors, which torch's tracers make, carry labels as real ones do.

Put on a GPU that the machine lacks, they would make autograd abort the process.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devguard.testing import frames, hooks
from devguard.testing.labels import label_of, set_label
from devguard.testing.standin import placement


def install(patches: hooks.Patches) -> None:
    real_device = hooks.FAKE_DEVICE.value

    def device(tensor: Tensor) -> Any:
        real = real_device.__get__(tensor)
        is_torchs = sys._getframe(1).f_code.co_filename.startswith(frames.TORCH)
        if is_torchs or real != placement.memory[0]:
            return real
        gpus = placement.gpus_among([label_of(tensor), placement.tracing_on()])
        return torch.device("cuda", gpus[0]) if gpus else real

    patches.replace(hooks.FAKE_DEVICE, property(device, real_device.fset))
    patches.wrap(hooks.MAKE_FAKE, _make_fake)


def _make_fake(
    original: Callable[..., Tensor], converter: Any, mode: Any, t: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    with hooks.NO_FUNCTION_MODES():
        fake, label = original(converter, mode, t, *args, **kwargs), label_of(t)
    return fake if label is None else set_label(fake, label)
