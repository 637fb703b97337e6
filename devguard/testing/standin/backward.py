"""The autograd engine selects a node's device before it runs it, but only a real device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from devguard.testing import hooks
from devguard.testing.labels import UNDECIDED, label_of, tensors_in
from devguard.testing.standin import current, functions, placement


def install(patches: hooks.Patches) -> None:
    patches.wrap(hooks.RUN_BACKWARD, _run_backward)
    patches.wrap(hooks.SAVED_TENSOR_HOOKS, _push_saved_tensor_hooks)
    node = hooks.BACKWARD_NODE.value
    for name in hooks.BACKWARD_METHODS:
        if hasattr(node, name):
            patches.set(node, name, _on_gradients_device(getattr(node, name)))


def guard_of_built_in_node(index: int) -> AbstractContextManager[None]:
    """For an operator with a Python kernel, if it is one of torch's own nodes that calls it."""
    node = hooks.CURRENT_NODE()
    is_built_in = node is not None and not isinstance(node, hooks.BACKWARD_NODE.value)
    return current.selected_by_torch(index) if is_built_in else nullcontext()


def _run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    # Hooks and checkpoints are not told their node, so they get the device of the outputs.
    # The selection belongs to this thread, so the work must stay on it.
    with (
        functions.observed(),
        current.guard_like_torchs(outputs),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return original(outputs, *args, **kwargs)


def _push_saved_tensor_hooks(original: Callable[..., None], pack: Any, unpack: Any) -> None:
    original(functions.observed()(pack), functions.observed()(unpack))


def _on_gradients_device(apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: Any, *gradients: Any) -> Any:
        tensors = tensors_in(gradients)
        if gpus := placement.gpus_among(map(label_of, tensors)):
            # The zeros that stand for unused outputs.
            unplaced = UNDECIDED if placement.is_simulated() else None
            placement.adopt([each for each in tensors if label_of(each) == unplaced], gpus[0])
        with current.guard_like_torchs(tensors):
            return apply(node, *gradients)

    return run
