"""Every private name of torch, Triton and Python that the checks use, and how they are patched.

A new release of either library should need changes here first.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import triton

from devguard.testing.versions import UnsupportedError


@dataclass(frozen=True)
class Hook:
    owner_name: str
    name: str
    gpu_only: bool = False  # CPU builds of torch lack it, and simulated mode supplies it

    @functools.cached_property
    def owner(self) -> Any:
        return pkgutil.resolve_name(self.owner_name)

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.owner, self.name)(*args, **kwargs)


_C, _CUDA = "torch._C", "torch.cuda"

# The current device. The guard's fast path reads the first two as well.
GET_DEVICE = Hook(_C, "_cuda_getDevice", gpu_only=True)
INITIALIZED = Hook(_CUDA, "_initialized")
SET_DEVICE = Hook(_C, "_cuda_setDevice", gpu_only=True)
ENTER_DEVICE = Hook(_CUDA, "_exchange_device")
LEAVE_DEVICE = Hook(_CUDA, "_maybe_exchange_device")
DEVICE_COUNT = Hook(_C, "_cuda_getDeviceCount", gpu_only=True)
CACHED_DEVICE_COUNT = Hook(_CUDA, "_cached_device_count")
DEVICE_PROPERTIES = Hook(_CUDA, "_get_device_properties", gpu_only=True)
CAN_ACCESS_PEER = Hook(_C, "_cuda_canDeviceAccessPeer", gpu_only=True)

# Streams and memory.
GET_STREAM = Hook(_C, "_cuda_getCurrentStream", gpu_only=True)
GET_RAW_STREAM = Hook(_C, "_cuda_getCurrentRawStream", gpu_only=True)
GET_DEFAULT_STREAM = Hook(_C, "_cuda_getDefaultStream", gpu_only=True)
SET_STREAM = Hook(_C, "_cuda_setStream", gpu_only=True)
SYNCHRONIZE = Hook(_C, "_cuda_synchronize", gpu_only=True)
IS_CAPTURING = Hook("torch.cuda.graphs", "_cuda_isCurrentStreamCapturing")
EMPTY_CACHE = Hook(_C, "_cuda_emptyCache", gpu_only=True)
MEMORY_STATS = Hook(_C, "_cuda_memoryStats", gpu_only=True)
RESET_PEAK_MEMORY = Hook(_C, "_cuda_resetPeakMemoryStats", gpu_only=True)
RESET_TOTAL_MEMORY = Hook(_C, "_cuda_resetAccumulatedMemoryStats", gpu_only=True)
COLLECT_SHARED_MEMORY = Hook(_C, "_cuda_ipc_collect", gpu_only=True)

# torch.accelerator has its own way to all of the above.
ACCELERATOR = Hook(_C, "_accelerator_getAccelerator")
ACCELERATOR_GET_DEVICE = Hook(_C, "_accelerator_getDeviceIndex")
ACCELERATOR_SET_DEVICE = Hook(_C, "_accelerator_setDeviceIndex")
ACCELERATOR_ENTER_DEVICE = Hook(_C, "_accelerator_exchangeDevice")
ACCELERATOR_LEAVE_DEVICE = Hook(_C, "_accelerator_maybeExchangeDevice")
ACCELERATOR_GET_STREAM = Hook(_C, "_accelerator_getStream")
ACCELERATOR_SET_STREAM = Hook(_C, "_accelerator_setStream")
ACCELERATOR_SYNCHRONIZE = Hook(_C, "_accelerator_synchronizeDevice")
ACCELERATOR_HAS_MEMORY = Hook(_C, "_accelerator_isAllocatorInitialized")
ACCELERATOR_MEMORY_STATS = Hook(_C, "_accelerator_getDeviceStats")
ACCELERATOR_RESET_PEAK_MEMORY = Hook(_C, "_accelerator_resetPeakStats")

# Seeing every torch call, in every thread and in backward.
DISPATCH_MODE = Hook("torch.utils._python_dispatch", "TorchDispatchMode")
PUSH_DISPATCH_MODE = Hook(_C, "_push_on_torch_dispatch_stack")
POP_DISPATCH_MODE = Hook(_C, "_pop_torch_dispatch_stack")
DISPATCH_MODES = Hook("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
DISPATCH_MODE_COUNT = Hook(_C, "_len_torch_dispatch_stack")
DISPATCH_MODE_AT = Hook(_C, "_get_dispatch_stack_at")
FUNCTION_MODE_COUNT = Hook(_C, "_len_torch_function_stack")
PUSH_FUNCTION_MODE = Hook(_C, "_push_on_torch_function_stack")
POP_FUNCTION_MODE = Hook(_C, "_pop_torch_function_stack")
FUNCTION_MODES = Hook("torch.overrides", "_get_current_function_mode_stack")
NO_FUNCTION_MODES = Hook(_C, "DisableTorchFunction")
WITH_FUNCTION_MODES = Hook(_C, "_EnableTorchFunction")
MODES_ARE_ASKED = Hook(_C, "_is_torch_function_mode_enabled")
SUBCLASSES_ARE_ASKED = Hook(_C, "_is_torch_function_enabled")
NO_DISPATCH_MODES = Hook(_C, "_DisableTorchDispatch")
DISPATCH_KEY = Hook(_C, "DispatchKey")
DISPATCH_KEY_SET = Hook(_C, "DispatchKeySet")
RUN_BACKWARD = Hook("torch.autograd", "_engine_run_backward")
CURRENT_NODE = Hook(_C, "_current_autograd_node")
SAVED_TENSOR_HOOKS = Hook("torch:_C._autograd", "_push_saved_tensors_default_hooks")
TOP_SAVED_TENSOR_HOOKS = Hook("torch:_C._autograd", "_top_saved_tensors_default_hooks")
IS_TRANSFORMING = Hook(_C, "_are_functorch_transforms_active")
BACKWARD_NODE = Hook("torch.autograd.function", "BackwardCFunction")
PARSE_TO = Hook("torch:_C._nn", "_parse_to")
DEFAULT_DEVICE = Hook("torch.utils._device", "CURRENT_DEVICE")
DEFAULT_DEVICE_MODE = Hook("torch.utils._device", "DeviceContext")
FACTORIES = Hook("torch.utils._device", "_device_constructors")
MAP_TENSORS = Hook("torch.utils._pytree", "tree_map_only")
THREAD_MAIN = Hook("threading:Thread", "_bootstrap_inner")
START_PROCESSES = (
    Hook("torch.multiprocessing", "start_processes"),
    Hook("torch.multiprocessing.spawn", "start_processes"),  # the one that `spawn` calls
)
MODULE_TABLES = ("_parameters", "_buffers")

# Operators, and the kernels that Python code registers for them.
OPERATOR = Hook("torch._ops", "OpOverload")
HIGHER_ORDER_OPERATOR = Hook("torch._ops", "HigherOrderOperator")
PYTHON_KERNELS = Hook("torch.library", "_impls")  # names such as "aten/add.Tensor/CUDA"
HAS_KERNEL = Hook(_C, "_dispatch_has_kernel_for_dispatch_key")
CALL_UNSEEN = Hook(_C, "_dispatch_call_boxed")  # no function mode hears of it
TRACING_MODE = Hook(_C, "_get_dispatch_mode")
TRACING_MODE_KEYS = Hook(_C, "_TorchDispatchModeKey")
MAKE_WRAPPER = Hook("torch:Tensor", "_make_wrapper_subclass")
FAKE_DEVICE = Hook("torch._subclasses:FakeTensor", "device")
MAKE_FAKE = Hook("torch._subclasses.fake_tensor:FakeTensorConverter", "from_real_tensor")
OPCHECK = Hook("torch.testing._internal.optests", "opcheck")
# From torch 2.13, torch registers such kernels too. They are not the user's to answer for.
# This module keeps their libraries in dicts, whose names change with the release.
TORCHS_OWN_KERNELS = "torch._native.registry"

# What DataParallel, `torch.load`, NCCL and NVTX do in C++.
SCATTER = Hook(_C, "_scatter", gpu_only=True)
GATHER = Hook(_C, "_gather", gpu_only=True)
BROADCAST = Hook(_C, "_broadcast", gpu_only=True)
BROADCAST_MANY = Hook(_C, "_broadcast_coalesced", gpu_only=True)
STORAGE_LOCATIONS = Hook("torch.serialization", "_package_registry")
RESTORE_STORAGE = Hook("torch.serialization", "default_restore_location")
NEW_PROCESS_GROUP = Hook("torch.distributed.distributed_c10d", "_new_process_group_helper")
NVTX = Hook("torch.cuda.nvtx", "_nvtx")

# Triton's way from `kernel[grid](...)` to the GPU.
ACTIVE_DRIVER = Hook("triton.runtime:driver", "_active")
COMPILE = Hook("triton:JITFunction", "_do_compile")
LOAD = Hook("triton.compiler:CompiledKernel", "_init_handles")
LAUNCHER = Hook("triton.compiler:CompiledKernel", "run")
TIME_CONFIG = Hook("triton.runtime:Autotuner", "_bench")
TUNING_DISK_CACHE = Hook("triton.runtime:Autotuner", "check_disk_cache")
# A launcher takes the grid (3), the stream, the function and four more before the kernel's own.
STREAM_ARGUMENT = 3
AFTER_FUNCTION = slice(5, None)
KERNEL_ARGUMENTS = slice(9, None)
NOT_LOADED = dict.fromkeys(("module", "function", "_run", "_module_pid"))

# Triton's interpreter.
_INTERPRETER = "triton.runtime.interpreter"
_BUILDER = f"{_INTERPRETER}:InterpreterBuilder"
INTERPRETED_LAUNCH = Hook(f"{_INTERPRETER}:InterpretedFunction", "run")
BUILDER = Hook(_INTERPRETER, "interpreter_builder")
SEMANTIC = Hook(_INTERPRETER, "interpreter_semantic")
HANDLE = Hook(_INTERPRETER, "TensorHandle")
NUMPY_DTYPE = Hook(_INTERPRETER, "_get_np_dtype")
CONVERT_ARGUMENT = Hook(_INTERPRETER, "_implicit_cvt")
PATCH_LANGUAGE = Hook(_INTERPRETER, "_patch_lang")
REWRITER = Hook(_INTERPRETER, "ASTTransformer")
REDUCE_OR_SCAN = Hook(f"{_INTERPRETER}:ReduceScanOpInterface", "apply")
CAST = Hook(_BUILDER, "cast_impl")
FLOAT_CAST = Hook(_BUILDER, "create_fp_to_fp")
UNARY = Hook(_BUILDER, "unary_op")
BINARY = Hook(_BUILDER, "binary_op")
FMA = Hook(_BUILDER, "create_fma")
DOT = Hook(_BUILDER, "create_dot")
MAX_NUMBER = Hook(_BUILDER, "create_maxnumf")
MIN_NUMBER = Hook(_BUILDER, "create_minnumf")
EXTERNAL_CALL = Hook(_BUILDER, "create_extern_elementwise")

# A custom Function's node has one or both of these, depending on the release.
BACKWARD_METHODS = ("apply", "apply_boxed")


def require(gpu: bool) -> None:
    """Raise unless every hook exists: a check that is not connected would pass anything."""
    hooks = [hook for hook in globals().values() if isinstance(hook, Hook)]
    missing = [hook for hook in hooks if (gpu or not hook.gpu_only) and not _exists(hook)]
    if missing:
        names = ", ".join(f"{hook.owner_name.replace(':', '.')}.{hook.name}" for hook in missing)
        raise UnsupportedError(
            f"devguard.testing cannot check launches with torch {torch.__version__} and Triton "
            f"{triton.__version__}, which lack {names}."
        )


def _exists(hook: Hook) -> bool:
    try:
        return hasattr(hook.owner, hook.name)
    except (ImportError, AttributeError):
        return False


class Patches(ExitStack):
    """Replaces attributes, and puts them back in reverse order on exit."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def replace(self, hook: Hook, value: Any) -> None:
        if inspect.ismodule(hook.owner) and callable(value):
            value = self._expiring(hook, value)
        self.set(hook.owner, hook.name, value)

    def wrap(self, hook: Hook, wrapper: Callable[..., Any]) -> None:
        """Route calls of `hook` through `wrapper(original, *args, **kwargs)`."""
        original = hook.value
        self.replace(hook, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def _expiring(self, hook: Hook, function: Callable[..., Any]) -> Callable[..., Any]:
        # A module imported meanwhile may keep the replacement: `from torch._C import ...`.
        live = [function]
        self.callback(live.clear)
        return lambda *args, **kwargs: (live[0] if live else hook.value)(*args, **kwargs)
