"""Kernels that Python code registers for an operator's CUDA key, as FlagGems does for aten's."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from devguard.testing import frames, hooks
from devguard.testing.labels import HOST, label_of, tensors_in
from devguard.testing.standin import placement

Run = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], Any]

# Those that replace aten's kernels. torch's own list of kernels loses entries that are still live
# whenever an old library for the same operator is collected.
_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def any_for_aten() -> bool:
    return bool(_libraries)


def has_cuda_kernel(operator: Any) -> bool:
    if operator.namespace == "aten":
        if not _libraries:
            return False
        key = _key_of(operator)
        return any(library.m is not None and key in library._op_impls for library in _libraries)
    has = functools.partial(hooks.HAS_KERNEL, operator.name())
    if placement.is_simulated() and _key_of(operator) not in hooks.PYTHON_KERNELS.value:
        # One in C++ cannot run, so its twin for the CPU is the better choice.
        return bool(operator._defined_in_python and has("CUDA"))
    return operator.namespace != "prim" and bool(has("CUDA"))


def _key_of(operator: Any) -> str:
    return f"{operator.name().replace('::', '/')}/CUDA"


def install(patches: hooks.Patches, run: Run) -> None:
    register: Callable[..., None] = Library.impl

    def keep_whole(holder: Library, keys: set[str]) -> None:
        """On the CPU, torch takes some operators apart before any dispatch mode sees them."""
        for _, name, backend in (key.split("/") for key in keys):
            if backend == "CUDA" and placement.is_simulated() and _is_composite(f"aten::{name}"):
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                register(holder, name, functools.partial(_choose, operator, run), "AutogradCPU")

    def impl(library: Library, *args: Any, **kwargs: Any) -> None:
        earlier = set(library._op_impls)
        register(library, *args, **kwargs)
        if library.ns == "aten" and frames.is_user_file(sys._getframe(1).f_code.co_filename):
            _libraries.add(library)
            keep_whole(library, library._op_impls - earlier)  # so that both go together

    patches.set(Library, "impl", impl)
    patches.callback(_libraries.clear)
    own = Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    patches.callback(own._destroy)
    for library in _users_libraries():
        _libraries.add(library)
        keep_whole(own, library._op_impls)


def _users_libraries() -> list[Library]:
    """Those from before the block that have CUDA kernels for aten."""
    torchs = _torchs_libraries()
    keys = hooks.PYTHON_KERNELS.value.difference(*(library._op_impls for library in torchs))
    keys = {key for key in keys if key.startswith("aten/") and key.endswith("/CUDA")}
    found = (each for each in gc.get_objects() if type(each) is Library) if keys else ()
    return [library for library in found if library.m is not None and keys & library._op_impls]


def _torchs_libraries() -> list[Library]:
    names = getattr(sys.modules.get(hooks.TORCHS_OWN_KERNELS), "__dict__", {})
    tables = (table for table in names.values() if isinstance(table, dict))
    return [each for table in tables for each in table.values() if isinstance(each, Library)]


def _is_composite(name: str) -> bool:
    try:
        has = functools.partial(hooks.HAS_KERNEL, name)
        return bool(has("CompositeImplicitAutograd") and not has("AutogradCPU"))
    except RuntimeError:  # a kernel may be registered for an operator that does not exist
        return False


def _choose(operator: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    gpus = placement.gpus_among(map(label_of, tensors_in(args))) if placement.memory else []
    if gpus and placement.requested() != HOST and has_cuda_kernel(operator):
        return run(operator, gpus[0], args, kwargs)
    with hooks.NO_FUNCTION_MODES():
        return operator._op_dk(hooks.DISPATCH_KEY.value.CompositeImplicitAutograd, *args, **kwargs)
