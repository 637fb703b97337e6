"""Which way a matmul or a layer goes on an H100. Choosing needs no GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devguard.fp8 import matmul
from devguard.fp8.arguments import FP8
from devguard.fp8.gpu import Gpu
from devguard.fp8.layer import fused
from devguard.fp8.matmul import cublas, hopper, portable
from devguard.fp8.matmul.problem import Problem, Way
from devguard.fp8.matmul.schedule import schedule

H100 = Gpu(processors=132, hopper=True)


@pytest.fixture
def way(monkeypatch):
    monkeypatch.setattr(portable, "plan", lambda *_: Way("portable"))
    monkeypatch.setattr(hopper, "plan", lambda *_: Way("hopper"))
    monkeypatch.setattr(cublas, "multiply", "cuBLAS")

    def way(
        M,
        N,
        K,
        block=128,
        gpu=H100,
        cuda="13.0",
        allow_cublas=True,
        weights=FP8,
        scales=torch.float32,
    ):
        monkeypatch.setattr(matmul, "require_fp8", lambda *_: gpu)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        return matmul._plan.__wrapped__(
            None, Problem(M, N, K, block, block), allow_cublas, weights, scales, None
        )

    return way


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "cuBLAS"),
        ({"allow_cublas": False}, "hopper"),
        ({"cuda": "12.8"}, "hopper"),
        ({"M": 128}, "hopper"),
        ({"M": 4097}, "hopper"),
        ({"N": 4100}, "hopper"),
        ({"K": 8192 + 128}, "hopper"),
        ({"M": 2**18}, "hopper"),
        ({"weights": torch.float8_e5m2}, "hopper"),
        ({"scales": torch.bfloat16}, "hopper"),
        ({"M": 16}, "portable"),
        ({"K": 8200}, "portable"),
        ({"block": 64}, "portable"),
        ({"gpu": Gpu(processors=148, hopper=False)}, "portable"),
    ],
    ids=str,
)
def test_each_way_gets_only_what_it_takes(way, change, expected):
    assert way(**{"M": 4096, "N": 4096, "K": 8192} | change) == expected


@settings(derandomize=True, database=None, deadline=None)
@given(M=st.integers(1, 3000), N=st.integers(1, 40000), K=st.integers(1, 40000))
def test_shares_cover_k_and_none_is_empty(M, N, K):
    problem = Problem(M, N, K, 128, 128)
    for tiling in (hopper.choose(problem, H100), portable.choose(problem, H100)):
        work = schedule(problem, tiling.m, tiling.n, tiling.splits, H100.processors)
        assert (work.splits - 1) * work.share < problem.blocks <= work.splits * work.share
        assert work.whole + work.shares // work.splits == work.tiles_m * work.tiles_n


@pytest.mark.parametrize(
    ("change", "one_kernel"),
    [
        ({}, True),
        ({"M": 8, "N": 151936}, True),
        ({"M": 9}, False),
        ({"M": 32, "N": 1024, "K": 1024}, True),
        ({"N": 128, "K": 16384}, False),
        ({"K": 4104}, False),
        ({"block_k": 64}, False),
        ({"experts": 8}, False),
    ],
    ids=str,
)
def test_few_rows_take_one_kernel(change, one_kernel):
    problem = Problem(1, 4096, 4096, 128, 128)._replace(**change)
    assert (fused.choose(problem, H100) is not None) == one_kernel
    assert fused.choose(problem, Gpu(148, hopper=False)) is None


@pytest.mark.parametrize(("rows_each", "tile_m"), [(1, 16), (16, 32), (128, 192), (256, 128)])
def test_the_tile_suits_the_average_group(rows_each, tile_m):
    tiling = hopper.choose(Problem(128 * rows_each, 1536, 2048, 128, 128, experts=128), H100)
    assert (tiling.m, tiling.splits) == (tile_m, 1)
