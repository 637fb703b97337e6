"""Models split over two devices, patched as docs/fp8.md says, against their dequantised twins."""

import copy

import pytest
import torch
from fp8_cases import GPU, run_from_docs
from torch.utils._pytree import tree_map_only

from devguard.fp8 import reference
from devguard.testing import two_devices

transformers = pytest.importorskip("transformers", minversion="5.27.1")
hf = pytest.importorskip("transformers.integrations.finegrained_fp8")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "attention_bias": True,
    "initializer_range": 0.05,
}
CONFIGS = {
    "dense": lambda: transformers.Qwen3Config(**SIZES),
    "experts": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=128
    ),
}


@pytest.fixture
def patched(monkeypatch):
    for name in ("fp8_linear", "fp8_grouped_matmul", "_apply_if_grad"):
        monkeypatch.setattr(hf, name, getattr(hf, name))  # so that each is put back
    if not GPU:  # torch counts integers only on a real GPU
        histc = torch.histc
        monkeypatch.setattr(torch, "histc", lambda x, **range: histc(x.float(), **range).int())
    run_from_docs("In transformers")


def twins(config):
    """A model with FP8 layers, and an ordinary one that holds the same weights dequantised."""
    twin = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    twin.set_experts_implementation("eager")
    for name, parameter in twin.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.5)
    model = copy.deepcopy(twin)
    hf.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    state, wanted = twin.state_dict(), model.state_dict()
    for name, wide in list(state.items()):
        if wanted[name].dtype == torch.float8_e4m3fn:
            pairs = [
                reference.quantize(matrix, 128, 128) for matrix in wide.view(-1, *wide.shape[-2:])
            ]
            weight, scales = (torch.stack(parts) for parts in zip(*pairs, strict=True))
            wide.copy_(reference.dequantize(weight, scales, 128, 128).view(wide.shape))
            state[name] = weight.view(wide.shape)
            state[name + "_scale_inv"] = scales.view(wanted[name + "_scale_inv"].shape)
    model.load_state_dict(copy.deepcopy(state), assign=True)
    model.set_experts_implementation("devguard")
    return model, twin


def split(model, first, second):
    """As `device_map` does: the last layer and what follows go to `second`, inputs and all."""
    model.to(first)
    for module in (model.model.layers[-1], model.model.norm, model.lm_head):
        module.to(second).register_forward_pre_hook(
            lambda _, *inputs: tree_map_only(torch.Tensor, lambda t: t.to(second), inputs),
            with_kwargs=True,
        )


def share_routing(twin, model):
    """Rounding can swap two experts that are nearly tied, and that is no error of a layer."""
    chosen = []
    for name, gate in twin.named_modules():
        if name.endswith("mlp.gate"):
            gate.register_forward_hook(lambda _, inputs, result: chosen.append(result[2]))

            def follow(_, inputs, result):
                experts = chosen.pop(0).to(result[0].device)
                return result[0], result[0].softmax(-1).gather(-1, experts), experts

            model.get_submodule(name).register_forward_hook(follow)


def logits_and_gradient(model, x, direction):
    x = x.to(model.device).detach().requires_grad_()
    logits = model(inputs_embeds=x, use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits, x, direction.to(logits.device))
    return logits.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_split_model_is_within_fp8s_error_of_its_twin(patched, kind, tokens):
    torch.manual_seed(0)
    model, twin = twins(CONFIGS[kind]())
    share_routing(twin, model)
    x, direction = torch.randn(2, tokens, 256) / 4, torch.randn(2, tokens, 64)
    expected = logits_and_gradient(twin, x, direction)
    with two_devices() as devices:
        split(model, devices.current, devices.other)
        results = logits_and_gradient(model, x, direction)
    errors = [reference.relative_error(*pair) for pair in zip(results, expected, strict=True)]
    print(f"{kind}, {tokens} tokens: errors of logits and gradient {errors}")
    # One rounding to FP8 is off by about 0.027, and several lie on the way to each value.
    assert all(0.002 < error < 0.1 for error in errors)
