"""Works out, from its shape, which values of a weight each of a checkpoint's scales covers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from devguard.fp8.arguments import ceil_div


class Blocks(NamedTuple):
    """Each scale covers `n` rows and `k` columns of the weight."""

    n: int
    k: int
    # The weight is a transposed view, and the scales are still those of what it views.
    flipped: bool = False

    def grid(self, scales: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """`scales` with the weight's axes, in the weight's order."""
        grid = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
        return grid.mT if self.flipped else grid


def is_transposed(matrix: torch.Tensor) -> bool:
    return (
        matrix.ndim > 1
        and min(matrix.shape[-2:]) > 1
        and matrix.stride(-2) == 1 < matrix.stride(-1)
    )


def find_blocks(
    name: str, scales: torch.Tensor, weight: torch.Tensor, block_size: Sequence[int] | None
) -> Blocks:
    """Raises, naming the scales `name`, unless there is exactly one way in which they fit."""
    *stack, N, K = weight.shape
    shape = (*scales.shape, *[1] * (weight.ndim - scales.ndim))
    known = _known_grids(stack, N, K, block_size)
    plain = known.get(shape)
    stored = None
    if is_transposed(weight) and not is_transposed(scales):
        stored = _known_grids(stack, K, N, block_size).get(shape)
    # A single row of scales is read as torch would broadcast it.
    if plain and stored and shape[-2] > 1:
        raise ValueError(
            f"{name} fits both the weight, which is a transposed view, and the matrix that it "
            f"views. If it belongs to that matrix, transpose {name} too. If not, make the weight "
            "contiguous"
        )
    if plain:
        return plain
    if stored:
        return Blocks(stored.k, stored.n, flipped=True)
    choices = ", ".join(f"{grid} for blocks of {b.n} x {b.k}" for grid, b in known.items())
    hint = "" if block_size else ". For other blocks, pass block_size"
    raise ValueError(f"{name} has shape {tuple(scales.shape)}, but must have {choices}{hint}")


def _known_grids(
    stack: list[int], N: int, K: int, block_size: Sequence[int] | None
) -> dict[tuple[int, ...], Blocks]:
    n, k = block_size or (128, 128)
    grids = {(*stack, ceil_div(N, n), ceil_div(K, k)): Blocks(n, k)}
    if block_size is None:
        grids[(*stack, N, 1)] = Blocks(1, K)
        grids[(*stack, 1, K)] = Blocks(N, 1)
    grids[(*stack, 1, 1)] = Blocks(N, K)
    return grids
