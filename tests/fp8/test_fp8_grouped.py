import pytest
import torch
from fp8_cases import assert_groups, assert_same, ends, quick, varied, weights
from hypothesis import given
from hypothesis import strategies as st

from devguard.fp8 import fp8_grouped_linear, reference
from devguard.fp8.arguments import FP8, OUTPUT_DTYPES
from devguard.fp8.gpu import Gpu
from devguard.fp8.groups import most_tiles

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

# Each expert's rows, and the rows after the last group.
GROUPS = {
    "decoding": ([0, 1, 0, 0, 2, 1, 0], 0),
    "uneven": ([70, 0, 1, 129, 16], 0),
    "rows left over": ([0, 40, 33], 20),
    "one left over": ([1, 0], 1),
    "all empty": ([0, 0], 30),
    "one expert": ([50], 0),
}
each_grouping = pytest.mark.parametrize(("sizes", "spare"), GROUPS.values(), ids=GROUPS)


def case(sizes, spare, device, N=136, K=272, block=(128, 128), dtype=torch.bfloat16):
    w, s = weights(N, K, device, *block, experts=len(sizes))
    x = varied(sum(sizes) + spare, K, device).to(dtype)
    return x, w, s, ends(sizes, device), reference.dequantize(w, s, *block)


@each_grouping
def test_each_group_meets_its_own_expert(device, sizes, spare):
    x, w, s, offsets, wide = case(sizes, spare, device)
    assert_groups(fp8_grouped_linear(x, w, s, offsets), x, wide, sizes)


@quick
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 15, 16, 17, 64, 65]), min_size=1, max_size=9),
    spare=st.sampled_from([0, 3]),
    block=st.sampled_from([(128, 128), (32, 64)]),
)
def test_any_groups(device, sizes, spare, block):
    x, w, s, offsets, wide = case(sizes, spare, device, N=48, K=144, block=block)
    y = fp8_grouped_linear(x, w, s, offsets, block_size=block)
    assert_groups(y, x, wide, sizes, run=block[1])


@given(
    sizes=st.lists(st.integers(0, 300), min_size=2, max_size=20),
    height=st.sampled_from([1, 16, 128]),
)
@quick
def test_there_is_room_for_every_tile(sizes, height):
    needed = sum(-(-size // height) for size in sizes)
    assert needed <= most_tiles(sum(sizes), len(sizes) - 1, height)


@pytest.mark.parametrize("sizes", [[1, 0, 2], [20, 0, 40]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize(
    ("block", "shape"),
    [((128, 128), (3, 2, 3)), ((1, 272), (3, 136)), ((136, 272), (3,)), ((68, 272), (3, 2, 1))],
    ids=["block", "row", "expert", "half an expert"],
)
def test_scales_as_checkpoints_store_them(device, sizes, dtype, block, shape):
    x, w, s, offsets, _ = case(sizes, 1, device, block=block)
    s = s.to(dtype)
    y = fp8_grouped_linear(
        x, w, s.view(shape), offsets, block_size=block if block[0] == 68 else None
    )
    assert_groups(y, x, reference.dequantize(w, s.float(), *block), sizes)


@each_grouping
@pytest.mark.parametrize("where", ["cpu", "a GPU without FP8"])
def test_without_fp8_arithmetic_it_dequantises(device, pretend, where, sizes, spare):
    if where != "cpu":
        pretend(Gpu(108, hopper=False, fp8=False))
    x, w, s, offsets, wide = case(sizes, spare, "cpu" if where == "cpu" else device)
    assert_groups(fp8_grouped_linear(x, w, s, offsets), x, wide, sizes, run=None)


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, 272), (24, 40)], ids=str)
def test_transposed_experts(device, dtype, block):
    sizes = [20, 0, 3]
    _, w, s, offsets, wide = case(sizes, 0, device, block=block)
    x = varied(25, 136, device).to(dtype)
    for scales, size in [(s.mT, block[::-1]), (s, block)]:
        y = fp8_grouped_linear(x, w.mT, scales, offsets, block_size=size)
        assert_groups(y, x, wide.mT, sizes, run=None)


@pytest.mark.parametrize("rows", [1, 10])
@pytest.mark.parametrize("cpu", [False, True])
def test_offsets_out_of_order_or_range_stay_inside_the_rows(device, rows, cpu):
    sizes = [0, 2 * rows, 0, rows, 0]
    x, w, s, offsets, _ = case(sizes, 0, "cpu" if cpu else device)
    wild = torch.tensor([-(2**31), 2 * rows, 1, 2**31 - 1, 2], dtype=torch.int32, device=x.device)
    assert_same(fp8_grouped_linear(x, w, s, wild), fp8_grouped_linear(x, w, s, offsets))


@pytest.mark.parametrize("rows", [1, 20])
def test_nan_stays_in_its_row_or_its_expert(device, rows):
    x, w, s, offsets, _ = case([rows, 0, rows, rows], 1, device)
    x[rows - 1, 0] = x[-1, 0] = s[1] = torch.nan
    w.view(torch.uint8)[3, 0, 0] = 0x7F
    spoiled = torch.zeros(len(x), 136, dtype=torch.bool)
    spoiled[rows - 1] = spoiled[2 * rows : 3 * rows, 0] = True
    assert torch.equal(fp8_grouped_linear(x, w, s, offsets).cpu().isnan(), spoiled)


@pytest.mark.parametrize(("M", "experts"), [(0, 3), (4, 0)])
def test_empty(device, M, experts):
    x, w = (
        torch.ones(M, 128, device=device),
        torch.empty(experts, 16, 128, dtype=FP8, device=device),
    )
    s, offsets = torch.ones(experts, 1, 1, device=device), ends([0] * experts, device)
    assert_same(fp8_grouped_linear(x, w, s, offsets), torch.zeros(M, 16))
