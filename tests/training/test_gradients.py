"""Each family's backward pass, by the verifier's cases and properties."""

from itertools import product

import pytest
import torch
from support import assert_passes_ruff, assert_refused

from kgen.kit.harness import Reach
from kgen.kit.tensors import Tensors
from kgen.runtime import loader
from kgen.verify import cases

ROPE = {"family": "rope", "heads": 6, "kv_heads": 3, "head_dim": 24}
FUSED = {"family": "fused_add_rmsnorm", "hidden_size": 2048, "residual": "return"}
GEMM = {"family": "gemm", "n": 48, "k": 40, "dtype": "bf16"}
LOSS = {"family": "linear_cross_entropy", "hidden_size": 24, "vocab_size": 700}
BY_TOKENS = LOSS | {"chunks": "tokens"}
TRIMUL = {"family": "trimul", "dim": 32, "hidden_dim": 16, "gate": "output"}
ATTENTION = {"family": "triangle_attention", "dim": 32, "heads": 1, "head_dim": 16}
TRANSITION = {"family": "transition", "dim": 32, "hidden_dim": 48}
RAGGED = {"dim": 24, "bias": True}
USUAL = {
    "trimul": TRIMUL | {"dtype": "bf16"},
    "triangle attention": ATTENTION,
    "transition": TRANSITION | {"dtype": "fp32", "compute_dtype": "bf16"},
    "the loss": LOSS,
    "the loss by tokens": BY_TOKENS,
    "a gated gemm": GEMM | {"epilogue": "silu_mul", "prologue": "rmsnorm"},
    "layernorm": {"family": "layernorm", "hidden_size": 1500},
    "llama's add and norm": FUSED | {"rounding": "llama"},
    "rope with norms": ROPE | {"qk_norm": "head", "rotary_dim": 8},
}
OTHERS = {
    "a hidden gate": TRIMUL | RAGGED | {"gate": "hidden", "direction": "incoming"},
    "a wide trimul": TRIMUL | {"dim": 130, "hidden_dim": 20, "gate": "hidden", "dtype": "fp16"},
    "an exact trimul": TRIMUL | RAGGED | {"compute_dtype": "fp32"},
    "the ending node": ATTENTION | RAGGED | {"node": "ending", "heads": 3, "head_dim": 6},
    "a transposed bias": ATTENTION | {"transpose_bias": True, "dtype": "fp32"},
    "relu": TRANSITION | RAGGED | {"activation": "relu", "dtype": "fp32"},
    "narrow rows": {"family": "rmsnorm", "hidden_size": 3, "dtype": "fp32"},
    "a sum that is made again": FUSED | {"dtype": "fp16", "weight_dtype": "fp32"},
    "a dropped sum": FUSED | {"residual": "discard", "rounding": "llama"},
    "wide layernorm": {"family": "layernorm", "hidden_size": 9000, "dtype": "fp32", "bias": False},
    "wide gemma": {
        "family": "rmsnorm",
        "hidden_size": 12_288,
        "epilogue": "add",
        "weight_offset": 1,
    },
    "rope": ROPE,
    "a loss for each token": LOSS | {"reduction": "none", "bias": True, "dtype": "fp32"},
    "a capped loss": LOSS | {"softcap": 3, "logit_scale": 0.5, "reduction": "sum"},
    "a smoothed loss": LOSS | {"label_smoothing": 0.1, "ignore_index": 0, "dtype": "fp16"},
    "a capped loss by tokens": BY_TOKENS | {"softcap": 3, "logit_scale": 8, "reduction": "sum"},
    "a biased loss by tokens": BY_TOKENS | {"label_smoothing": 0.1, "bias": True, "dtype": "fp16"},
    "a plain gemm": GEMM | {"dtype": "fp32"},
    "a gemm that adds": GEMM | {"epilogue": "add", "bias": True, "alpha": 0.3, "dtype": "fp16"},
    "gelu": GEMM | {"epilogue": "gelu", "bias": True, "alpha": -2},
    "geglu": GEMM | {"epilogue": "gelu_tanh_mul", "prologue": "rmsnorm", "weight_offset": 1},
    "few rows": GEMM | {"prologue": "rmsnorm", "rounding": "llama", "early_loads": True},
    "rope in pairs": ROPE | {"rope": "pairs", "qk_norm": "all", "weight_offset": 1},
}


@pytest.mark.parametrize("entry", USUAL.values(), ids=USUAL)
def test_gradients_are_right(entry, write_kernel, device):
    kernel = write_kernel(**entry, backward=True)
    module, harness = (
        loader.load_file(kernel.path),
        kernel.spec.family.harness(kernel.spec.parameters),
    )

    def selects(check):
        """The other families' forward passes have tests of their own."""
        is_new = entry in (LOSS, BY_TOKENS) or check.name.startswith("gradients")
        return is_new and check.reach == Reach.ANYWHERE

    for case in harness.cases([]):
        if selects(case):
            cases.check(case, module, cases.expect(case, harness.reference(), device, 0), device, 0)
    for promise in harness.promises():
        if selects(promise):
            promise.check(module, Tensors(device))


@pytest.mark.kernels
@pytest.mark.parametrize("entry", USUAL.values(), ids=USUAL)
def test_a_backward_pass_compiles(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry, backward=True), only="gradients: normal")


@pytest.mark.parametrize("entry", OTHERS.values(), ids=OTHERS)
def test_another_form_is_right(entry, write_kernel, device):
    kernel = write_kernel(**entry, backward=True)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    case = harness.with_gradients().quick_sample()
    expected = cases.expect(case, harness.reference(), device, 0)
    assert any(name.startswith("result['grad ") for name in expected.own)
    cases.check(case, loader.load_file(kernel.path), expected, device, 0)


@pytest.mark.slow
@pytest.mark.parametrize("entry", (USUAL | OTHERS).values(), ids=USUAL | OTHERS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry, backward=True))


def test_every_form_passes_ruff(write_kernel, tmp_path):
    norms = [
        {"family": "layernorm"},
        {"family": "rmsnorm", "epilogue": "add", "weight_offset": 1},
        *(FUSED | {"residual": r, "rounding": "llama"} for r in ("discard", "return")),
        FUSED,
    ]
    entries = [norm | {"hidden_size": size} for norm, size in product(norms, (100, 128, 2**20 - 1))]
    for number, entry in enumerate([*entries, *USUAL.values(), *OTHERS.values()]):
        write_kernel(**entry, backward=True, name=f"k{number}")
    assert_passes_ruff(tmp_path)


def test_a_file_without_gradients_has_no_trace_of_them(write_kernel):
    text = write_kernel("rmsnorm", hidden_size=64, backward=False).path.read_text()
    assert "backward =" not in text and "_backward" not in text


@pytest.mark.parametrize("option", ["--coerce", "--residual=inplace"])
def test_what_would_lose_gradients_is_refused(option, kgen):
    result = kgen("render", "fused_add_rmsnorm", "--hidden-size", 64, "--backward", option)
    assert_refused(result, "backward")


@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
def test_a_pair_module_does_not_train_in_float16(family, kgen):
    result = kgen("render", family, "--compute-dtype", "fp16", "--backward")
    assert_refused(result, "backward", "bfloat16 or float32")


def test_an_eager_call_takes_no_operator_either_way(load_kernel, device):
    module = load_kernel(**GEMM, backward=True)
    x, *parts = (
        torch.ones(rows, 40, dtype=torch.bfloat16, device=device, requires_grad=True)
        for rows in (2, 32, 16)
    )
    with torch.profiler.profile() as profile:
        module.run(x, parts).sum().backward()
    assert [event.name for event in profile.events() if "kgen::" in event.name] == []
    assert x.grad.eq(48).all() and all(part.grad.eq(2).all() for part in parts)
