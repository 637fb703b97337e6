"""torch.compile and CUDA graphs."""

import pytest
import torch
from fp8_cases import GPU, assert_same, needs_gpu

from devguard import fp8

# Without a GPU there are no values to compare, but tracing needs none.
DEVICE, BACKEND = ("cuda", "inductor") if GPU else ("meta", "aot_eager")


def layer(x, w):
    A, As = fp8.act_quant(x)
    B, Bs = fp8.triton_quantize_fp8_block(w)
    return (
        fp8.w8a8_block_fp8_matmul_triton(A, B, As, Bs, [128, 128]),
        fp8.fp8_block_matmul(A, B, As, Bs, output_dtype=torch.bfloat16),
        fp8.weight_dequant_block(B, Bs),
        As,
        Bs,
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    w = torch.randn(2000, 200, device=DEVICE, requires_grad=True).T
    for M in (3, 70):
        x = torch.randn(2, M, 2000, device=DEVICE)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and M > 3 else "default"):
            results = compiled(x, w)
        shapes = [(2, M, 200), (2, M, 200), (200, 2000), (2, M, 16), (2, 16)]
        assert [result.shape for result in results] == shapes
        assert not any(result.requires_grad for result in results)
        if GPU:
            for result, expected in zip(results, layer(x, w), strict=True):
                assert_same(result, expected)


@needs_gpu
@pytest.mark.parametrize("M", [2, 70, 4096])
def test_a_cuda_graph_follows_new_inputs(M):
    x, w = torch.randn(M, 8192, device="cuda"), torch.randn(2048, 8192, device="cuda")
    layer(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(x, w)
    for _ in range(3):
        x.normal_()
        w.normal_()
        graph.replay()
        for result, expected in zip(results, layer(x, w), strict=True):
            assert_same(result, expected)
