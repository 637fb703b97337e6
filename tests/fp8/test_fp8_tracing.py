"""torch.compile and CUDA graphs."""

import pytest
import torch
from fp8_cases import GPU, assert_same, ends, needs_gpu, weights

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


def block(x, dense, bias, experts, offsets):
    hidden = fp8.fp8_linear(x, *dense, bias)
    return fp8.fp8_grouped_linear(hidden.flatten(end_dim=-2).relu(), *experts, offsets)


def block_inputs(M, device):
    x = torch.randn(2, M, 384, device=device, requires_grad=True)
    bias = torch.randn(256, device=device, requires_grad=True)
    dense = map(torch.nn.Parameter, weights(256, 384, device))
    return x, tuple(dense), bias, weights(144, 256, device, experts=3), ends([M, 0, M], device)


def with_gradients(function, x, dense, bias, *rest):
    y = function(x, dense, bias, *rest)
    return y, *torch.autograd.grad(y, (x, bias), y.detach())


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_layers_compile_to_one_graph_with_their_gradients(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    for M in (4, 70):
        inputs = block_inputs(M, "cuda" if GPU else "cpu")
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and M > 4 else "default"):
            results = with_gradients(compiled, *inputs)
        assert all(result.any() for result in results)
        torch.testing.assert_close(results, with_gradients(block, *inputs), rtol=1e-3, atol=10)
    with torch.no_grad():
        assert_same(compiled(*inputs), block(*inputs))


def test_a_compiled_layer_takes_a_transposed_view_and_a_block_size():
    torch.compiler.reset()
    device = "cuda" if GPU else "cpu"
    x, (w, s) = torch.randn(3, 256, device=device), weights(256, 256, device, 32, 64)

    def layer(x):
        return fp8.fp8_linear(x, w.T, s.T, block_size=[64, 32])

    assert_same(torch.compile(layer, fullgraph=True, backend=BACKEND)(x), layer(x))


@pytest.mark.parametrize(
    ("name", "weight", "bias"),
    [("weight", (16, 128), 16), ("weight", (256,), 16), ("bias", (16, 256), 17)],
    ids=str,
)
def test_a_compiled_layer_that_trains_names_a_bad_shape(name, weight, bias):
    torch.compiler.reset()
    x, bias = torch.ones(3, 256, requires_grad=True), torch.ones(bias, requires_grad=True)
    compiled = torch.compile(fp8.fp8_linear, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=f"^{name} must have"):
        compiled(x, torch.ones(weight).to(torch.float8_e4m3fn), torch.ones(()), bias)


@pytest.mark.parametrize("through", [pytest.param("a matmul", marks=needs_gpu), "dequantising"])
def test_a_compiled_backward_through_quantised_rows_raises_only_when_it_runs(through):
    torch.compiler.reset()
    B, Bs = weights(128, 128, "cuda" if GPU else "cpu")

    @torch.compile(fullgraph=True, backend=BACKEND)
    def residual(x):
        if through == "dequantising":
            return x + fp8.weight_dequant_block(B[:2], x.amax(1, keepdim=True), [1, 128])
        A, As = fp8.act_quant(x)
        return x + fp8.fp8_block_matmul(A, B, As, Bs)

    y = residual(torch.ones(2, 128, device=B.device, requires_grad=True))
    with pytest.raises(RuntimeError, match="fp8_linear"):
        y.sum().backward()


@needs_gpu
@pytest.mark.parametrize("M", [1, 70])
def test_a_cuda_graph_of_the_layers_follows_new_rows_and_groups(M):
    inputs = block_inputs(M, "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        with_gradients(block, *inputs)
        with torch.cuda.graph(graph, stream=stream):
            results = with_gradients(block, *inputs)
        for sizes in ([0, 2 * M, 0], [1, 0, M], [0, 0, 0]):
            inputs[0].detach().normal_()
            inputs[-1].copy_(ends(sizes, "cuda"))
            graph.replay()
            for result, expected in zip(results, with_gradients(block, *inputs), strict=True):
                assert_same(result, expected)
