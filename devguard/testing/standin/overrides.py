"""Kernels that Python code registers for an operator's CUDA key, as FlagGems does for aten's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from devguard.testing import hooks
from devguard.testing.labels import label_of, tensors_in
from devguard.testing.standin import placement

Run = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], Any]


def has_cuda_kernel(operator: Any) -> bool:
    key, name = _names_of(operator)
    if key not in hooks.PYTHON_KERNELS.value:
        return False
    module, table = hooks.TORCHS_OWN_KERNELS
    return (name, "CUDA") not in getattr(sys.modules.get(module), table, ())


@functools.cache
def _names_of(operator: Any) -> tuple[str, str]:
    namespace, _, name = operator.name().partition("::")
    return f"{namespace}/{name}/CUDA", name


def keep_whole(patches: hooks.Patches, run: Run) -> None:
    """Let a CUDA kernel run for an operator that, on the CPU, falls apart into others.

    torch takes those apart at the autograd key, before any dispatch mode sees them.
    """

    def intercept(library: Library, key: str) -> None:
        namespace, name, backend = key.split("/")
        is_composite = backend == "CUDA" and _is_composite(f"{namespace}::{name}")
        if is_composite and namespace == "aten":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if has_cuda_kernel(operator):
                register(library, name, functools.partial(_choose, operator, run), "AutogradCPU")

    def impl(library: Library, *args: Any, **kwargs: Any) -> None:
        earlier = set(library._op_impls)
        register(library, *args, **kwargs)
        for key in library._op_impls - earlier:
            intercept(library, key)  # in the same library, so that both go together

    register: Callable[..., None] = Library.impl
    patches.set(Library, "impl", impl)
    own = Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    patches.callback(own._destroy)
    for key in [key for key in hooks.PYTHON_KERNELS.value if key.endswith("/CUDA")]:
        intercept(own, key)


def _is_composite(name: str) -> bool:
    try:
        has = functools.partial(hooks.HAS_KERNEL, name)
        return bool(has("CompositeImplicitAutograd") and not has("AutogradCPU"))
    except RuntimeError:  # a kernel may be registered for an operator that does not exist
        return False


def _choose(operator: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    gpus = placement.gpus_among(map(label_of, tensors_in(args))) if placement.memory else []
    if gpus and has_cuda_kernel(operator):
        return run(operator, gpus[0], args, kwargs)
    with hooks.NO_FUNCTION_MODES():
        return operator._op_dk(hooks.DISPATCH_KEY.value.CompositeImplicitAutograd, *args, **kwargs)
