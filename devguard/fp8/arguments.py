"""Checks of a caller's arguments, and the integer arithmetic that sizes a launch."""

from collections.abc import Sequence

import torch

FP8 = torch.float8_e4m3fn
OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WEIGHT_DTYPES = (FP8, torch.float8_e5m2)
FLOAT_DTYPES = (*OUTPUT_DTYPES, torch.float64, *WEIGHT_DTYPES)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e8m0fnu)
# As `dims`: any number of dimensions, even none.
ANY = -1


# Triton's own `cdiv` and `next_power_of_2` cost microseconds when called from the host.
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_tensor(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], dims: int | None = None
) -> None:
    """With `dims` left out, any number of dimensions but zero will do."""
    check_is_tensor(name, tensor)
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.ndim == 0 if dims is None else dims not in (ANY, tensor.ndim):
        raise ValueError(f"{name} must have {dims or '1 or more'} dimensions, not {tensor.ndim}")


def check_block(name: str, size: object) -> int:
    if not isinstance(size, int):
        raise TypeError(f"{name} must be an integer, not {type(size).__name__}")
    if size < 1:
        raise ValueError(f"{name} must be positive, not {size}")
    return size


def check_block_pair(name: str, size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, (list, tuple)) or len(size) != 2:
        raise ValueError(f"{name} must be [rows, columns], not {size}")
    return check_block(f"{name}[0]", size[0]), check_block(f"{name}[1]", size[1])


def check_scales(name: str, scales: torch.Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, scales, SCALE_DTYPES)
    if scales.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, one scale per block, not {tuple(scales.shape)}"
        )


def check_same_device(first_name: str, first: torch.Tensor, **others: torch.Tensor) -> None:
    device = first.device
    for name, tensor in others.items():
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {device}")
