"""Every branch of the moe template is well formatted, verifies, and agrees with transformers."""

from itertools import product

import pytest
import torch
from mutation import assert_a_case_tells
from support import (
    assert_keeps_its_contract,
    assert_passes_cases,
    assert_passes_ruff,
    assert_refused,
)

from kgen.kit.tensors import Tensors

SMALL = {"family": "moe", "hidden_size": 96, "intermediate_size": 64, "experts": 4, "top_k": 2}
RAGGED = SMALL | {"hidden_size": 44, "intermediate_size": 21, "experts": 5, "top_k": 3}
ORDERED = SMALL | {"weights": "int4", "act_order": True}
GIVEN = SMALL | {"routing": "given"}
CLAMPED = GIVEN | {"activation": "clamped_swiglu", "bias": True}
FEW_AND_GROUPED = ("1 tokens alone", "9 tokens alone")
VARIANTS = {
    "ragged, shared": RAGGED | {"shared_expert": True, "renormalize": True},
    "int4 with zeros": SMALL | {"weights": "int4", "group_size": 64, "zero_points": True},
    "FP8 blocks": SMALL | {"weights": "fp8", "group_size": 32, "scale_rows": 32, "dtype": "fp16"},
    "float32": RAGGED | {"dtype": "fp32", "experts": 16, "top_k": 2},
    "FP8 rows": RAGGED | {"weights": "fp8", "group_size": 0},
    "int8 rows": SMALL | {"weights": "int8", "group_size": 0, "dtype": "fp16"},
    "one of one": SMALL | {"hidden_size": 1, "intermediate_size": 1, "experts": 1, "top_k": 1},
    "activation order": ORDERED | {"group_size": 32, "zero_points": True},
    "two group sizes": SMALL | {"weights": "int4", "group_size": 64, "down_group_size": 32},
    "FP8 rows and groups": RAGGED | {"weights": "fp8", "group_size": 0, "down_group_size": 32},
    "ordered, down in rows": ORDERED | {"weights": "int8", "group_size": 32, "down_group_size": 0},
    "ordered, two group sizes": ORDERED | {"group_size": 64, "down_group_size": 32},
    "many experts": RAGGED | {"experts": 130, "shared_expert": True, "renormalize": True},
    "wide": SMALL | {"hidden_size": 1088, "intermediate_size": 320, "weights": "int4"},
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


def test_keeps_its_contract(write_kernel, device):
    assert_keeps_its_contract(write_kernel(**VARIANTS["ragged, shared"]), device)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["int4 with zeros", "FP8 blocks", "ordered, two group sizes"])
def test_grouped_tokens_verify(name, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**VARIANTS[name]), only="9 tokens alone")


@pytest.mark.kernels
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_gate_and_its_up_in_two_orders_verify(tokens, write_kernel, assert_verifies):
    kernel = write_kernel(**VARIANTS["ordered, two group sizes"])
    assert_verifies(kernel, only=f"{tokens} tokens, two orders")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_experts_are_routed_as_a_stable_sort_would(dtype, load_kernel, device):
    module = load_kernel(**VARIANTS["many experts"], dtype=dtype)
    logits = torch.randn(7, 131, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    logits[1], logits[2], logits[3, 1:] = logits[1].round(), logits[2] - 200, -torch.inf
    logits[4], logits[4, 0] = 0.0, -0.0
    bits = logits.view(torch.int16)
    bits[5, 9], bits[6] = -1, -1  # the NaN that ranks lowest
    experts, scores = module._route(logits, len(logits), "portable")
    best = logits[:5, :-1].float().sort(descending=True, stable=True)
    assert experts[:5].tolist() == best.indices[:, :3].tolist()
    torch.testing.assert_close(scores[:5], best.values[:, :3].softmax(-1))
    assert scores[5:].isnan().all() and experts[6].tolist() == [0, 1, 2]


@pytest.mark.parametrize("tokens", [1, 7])
def test_agrees_with_transformers_grouped_mm(tokens, write_kernel, load_kernel, device):
    pytest.importorskip("transformers")
    entry = SMALL | {"renormalize": True}
    spec = write_kernel(**entry).spec
    harness = spec.family.harness(spec.parameters)
    case = harness.workload(tokens).case
    ours, theirs = (
        case.prepare(each, Tensors(device))()
        for each in (load_kernel(**entry), harness.peers()["grouped_mm"])
    )
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.03)


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    largest = {"hidden_size": 2**15, "intermediate_size": 2**16, "experts": 1024, "top_k": 32}
    weights = [{"dtype": "fp32"}, {"weights": "fp8", "scale_rows": 32}]
    weights += [{"weights": kind, "group_size": 0} for kind in ("fp8", "int8")]
    weights += [{"weights": "int4", "zero_points": True}]
    weights += [{"weights": "int4", "zero_points": True, "down_group_size": 32, "act_order": True}]
    weights += [{"weights": "fp8", "scale_rows": 32, "down_group_size": 0}]
    weights += [{"weights": "int8", "act_order": True}]
    extras = [{"targets": []}, {"shared_expert": True, "renormalize": True}]
    for number, (a, b, c) in enumerate(product([{}, largest], weights, extras)):
        write_kernel(**SMALL | a | b | c, name=f"moe{number}")
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--top-k 5", "top_k"),
        ("--zero-points", "zero_points"),
        ("--weights int4", "intermediate_size"),
        ("--weights fp8 --dtype fp32", "dtype"),
        ("--weights fp8 --group-size 48", "group_size"),
        ("--weights fp8 --down-group-size 48", "down_group_size"),
        ("--down-group-size 32", "down_group_size"),
        ("--weights fp8 --act-order", "act_order"),
        ("--weights fp8 --scale-rows 128", "scale_rows"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(options, word, kgen):
    sizes = "--hidden-size 64 --intermediate-size 24 --experts 4 --top-k 2"
    assert_refused(kgen("render", "moe", *sizes.split(), *options.split()), word)


# Experts beyond Mixtral's, each with the cases that reach what it has of its own.
OPTIONS = {
    "gpt-oss": (CLAMPED | {"layout": "transposed"}, "large values"),
    "MXFP4": (CLAMPED | {"layout": "interleaved", "weights": "mxfp4"}, *FEW_AND_GROUPED),
    "NVFP4, no gate": (GIVEN | {"activation": "relu2", "weights": "nvfp4"}, *FEW_AND_GROUPED),
    "GeGLU": (RAGGED | {"routing": "given", "activation": "gelu_tanh", "dtype": "fp16"}, "normal"),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_passes_its_cases(name, write_kernel, device):
    entry, *cases = OPTIONS[name]
    assert_passes_cases(write_kernel(**entry), device, *cases)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_verifies(name, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**OPTIONS[name][0]))


@pytest.mark.parametrize(
    ("old", "new"), [("gate > LIMIT, LIMIT", "gate > LIMIT, gate"), ("(up + 1)", "up")]
)
def test_a_wrong_clamped_gate_is_caught(old, new, write_kernel, device):
    kernel = write_kernel(**OPTIONS["MXFP4"][0], limit=0.5)
    assert_a_case_tells(kernel, device, "1 tokens alone", old, new)
