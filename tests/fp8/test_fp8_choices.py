"""Which way a matmul goes on an H100. Choosing needs no GPU."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devguard.fp8 import matmul
from devguard.fp8.gpu import Gpu
from devguard.fp8.matmul import cublas, hopper, portable
from devguard.fp8.matmul.problem import Problem

H100 = Gpu(processors=132, hopper=True)


@pytest.fixture
def way(monkeypatch):
    monkeypatch.setattr(portable, "plan", lambda *_: "portable")
    monkeypatch.setattr(hopper, "plan", lambda *_: "hopper")
    monkeypatch.setattr(cublas, "multiply", "cuBLAS")

    def way(M, N, K, block=128, gpu=H100, cuda="13.0", allow_cublas=True):
        monkeypatch.setattr(matmul, "describe", lambda *_: gpu)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        return matmul._plan.__wrapped__(None, None, Problem(M, N, K, block, block), allow_cublas)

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
        splits, share = problem.split(tiling.splits)
        # Hopper's kernel would release a slot that it never held, and hang, on an empty share.
        assert (splits - 1) * share < problem.blocks <= splits * share
        jobs = splits * math.prod(problem.tiles(tiling.m, tiling.n))
        assert splits == 1 or jobs <= 2 * H100.processors
