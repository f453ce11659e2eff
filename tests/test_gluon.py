"""Hopper's Gluon kernels: which tiles take them, how they read, and what `kgen verify` claims."""

import ast
from dataclasses import replace
from itertools import product

import pytest
import torch
from support import assert_passes_ruff, edit

from kgen.codegen import templating, tiles, tunings
from kgen.kit import fields, targets
from kgen.kit.compare import MismatchError
from kgen.kit.errors import KgenError
from kgen.specs import spec
from kgen.tune import tuner
from kgen.verify import gluon, mutation, waiting
from kgen.verify.job import Job, Options, perform
from kgen.verify.report import NEEDS_KNOWN_TRITON, ONLY_COMPILED, Check
from kgen.verify.source import Source, is_gluon_function
from kgen.verify.verifier import Verifier

H100 = targets.find("h100")
PINNED = {"tile": {"gluon": True}}
PRODUCT = {"family": "quantized_gemm", "n": 1152, "k": 1024, "dtype": "bf16"}
FP8 = PRODUCT | PINNED | {"weights": "fp8", "fp8_activations": True, "scale_rows": 128}
INT4 = PRODUCT | PINNED | {"weights": "int4"}
LAYER = {"family": "moe", "hidden_size": 704, "intermediate_size": 320, "experts": 8, "top_k": 2}
GPT_OSS = {"bias": True, "layout": "interleaved", "activation": "clamped_swiglu"}
TRIMUL = {"family": "trimul"}
LATENT = {"family": "latent_attention", "heads": 20, "nope_dim": 192, "value_dim": 256}
PREFILL = {"family": "prefill_attention", "heads": 10, "kv_heads": 2}
VARIANTS = {
    "AlphaFold": TRIMUL | {"dtype": "bf16", "gate": "output"},
    "incoming, biased": TRIMUL | {"dtype": "fp16", "direction": "incoming", "bias": True},
    "wide": TRIMUL | {"dim": 384},
    "wide, output gate": TRIMUL | {"dim": 256, "gate": "output", "direction": "incoming"},
    "int4": INT4,
    "int4, gated": INT4 | {"zero_points": True, "group_size": 256, "epilogue": "silu_mul"},
    "int8, ragged": INT4 | {"weights": "int8", "n": 333, "k": 1120, "act_order": True},
    "NVFP4": INT4 | {"weights": "nvfp4", "n": 1000, "k": 1056, "epilogue": "gelu_mul"},
    "FP8 weights": INT4 | {"weights": "fp8", "group_size": 0, "k": 1040, "dtype": "fp16"},
    "FP8 blocks": FP8 | {"n": 1100, "bias": True, "epilogue": "add"},
    "FP8 output": FP8 | {"n": 1280, "epilogue": "silu_mul", "fp8_output": True},
    "FP8 rows": FP8 | {"n": 1001, "group_size": 0, "scale_rows": 1, "fp8_input": True},
    "int4 experts": LAYER | {"weights": "int4", "zero_points": True, "down_group_size": 32},
    "MXFP4 experts": LAYER | GPT_OSS | {"weights": "mxfp4", "routing": "given"},
    "NVFP4 experts": LAYER | {"weights": "nvfp4", "activation": "relu2", "dtype": "fp16"},
    "FP8 experts": LAYER | {"weights": "fp8", "scale_rows": 64, "group_size": 0},
    "latent, paged": LATENT | {"page_size": 128, "early_loads": True},
    "latent, two groups of heads": LATENT | {"heads": 40, "kv_rank": 256, "dtype": "fp16"},
    "latent with a LoRA": LATENT | {"heads": 4, "lora_rank": 8, "page_size": 64},
    "prefill, heads of 64": PREFILL | {"head_dim": 64, "sinks": True},
    "prefill, heads of 128": PREFILL | {"head_dim": 128, "page_size": 64, "dtype": "fp16"},
    "prefill, heads of 256": PREFILL | {"head_dim": 256, "heads": 2, "page_size": 256},
}
needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)


def takes_gluon(entry, stored=None):
    """For each of the first stage's buckets on an H100."""
    kernel = spec.parse(entry)
    row = tiles.choose(kernel, stored or {})[kernel.stages[0].name]["h100"]
    return [choice.tile.gluon for choice in row]


@needs_hopper
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    report = assert_verifies(write_kernel(**entry))
    assert any("busy stream" in check.name and check.status == "passed" for check in report.checks)
    assert not any(check.detail == ONLY_COMPILED for check in report.checks)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("wide, output gate", "normal"),
        ("NVFP4", "17 rows"),
        ("FP8 output", "normal"),
        ("latent, paged", "normal"),
        ("prefill, heads of 64", "a soft cap"),
    ],
)
def test_without_a_gpu_it_is_compiled(name, case, write_kernel, compiler_worker):
    """The showcase and the limits of the machine code have the other main loops."""
    kernel = write_kernel(**VARIANTS[name])
    job = Job(kernel, "compiled", H100, Options(only=case), "sm_90")
    events = list(compiler_worker.stream(perform, job))
    launched = frozenset().union(*(getattr(event, "kernels", ()) for event in events))
    assert {event.status for event in events if isinstance(event, Check)} == {"passed"}
    assert Source(kernel.path).gluon_kernels <= launched


def test_every_form_passes_ruff(write_kernel, tmp_path):
    forms = product((128, 256), ("hidden", "output"), ("fp32", "bf16"), ("front", "back"))
    entries = [
        TRIMUL | {"dim": dim, "gate": gate, "dtype": dtype, "tile": {f"{stage}.gluon": False}}
        for dim, gate, dtype, stage in forms
    ]
    four = [each | {"parts": 4, "bias": True} for each in (INT4, FP8, VARIANTS["FP8 rows"])]
    for number, entry in enumerate([*VARIANTS.values(), *entries, *four]):
        assert Source(write_kernel(**entry, name=f"k{number}").path).gluon_kernels
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize("dim", [128, 384])
@pytest.mark.parametrize("gate", ["hidden", "output"])
def test_a_backward_pass_takes_none_of_its_names(dim, gate, write_kernel):
    """A later definition replaces an earlier one, and a file's own hides the library's."""
    alone, both = (
        ast.parse(write_kernel("trimul", dim=dim, gate=gate, backward=flag).path.read_text()).body
        for flag in (False, True)
    )
    last = {node.name: node for node in both if isinstance(node, ast.FunctionDef)}
    assert all(is_gluon_function(last[node.name]) for node in alone if is_gluon_function(node))


def test_only_large_products_and_full_experts_take_it():
    assert takes_gluon(PRODUCT | {"weights": "int4", "n": 4096}) == [False] * 6 + [True]
    assert not any(takes_gluon(PRODUCT | {"weights": "int4"}))
    assert takes_gluon(LAYER | {"weights": "int4"}) == [False] * 3 + [True]
    assert not any(takes_gluon(LAYER))


def test_a_file_without_it_does_not_import_it(write_kernel):
    assert "experimental" not in write_kernel("trimul", targets=["a100"]).path.read_text()
    assert "experimental" not in write_kernel("trimul", dim=64).path.read_text()


def test_a_pin_of_another_field_chooses_the_plain_kernel():
    assert takes_gluon(TRIMUL) == [True]
    assert takes_gluon(TRIMUL | {"tile": {"front.num_stages": 2}}) == [False]
    assert takes_gluon(TRIMUL | {"tile": {"front.num_stages": 2, "gluon": True}}) == [True]


@pytest.mark.parametrize(("pins", "flags"), [({}, {False, True}), ({"num_stages": 2}, {False})])
def test_the_tuner_times_both_kernels_unless_a_pin_chooses(pins, flags):
    kernel = spec.parse(TRIMUL | {"tile": pins})
    stage = kernel.stages[0]
    current = tiles.choose(kernel, {})[stage.name]["h100"][0].tile
    pool = tuner.candidates(kernel, stage, H100, stage.buckets[0], current)
    assert {tile.gluon for tile in pool} == flags


def test_a_tuning_from_before_it_keeps_its_plain_kernel():
    kernel = spec.parse(TRIMUL)
    family, stage = kernel.family, kernel.stages[0]
    tile = fields.stated(replace(stage.heuristic(H100, stage.buckets[0]), gluon=False))
    key = (family.name, family.tuning_key(kernel.parameters), "h100", stage.name, None)
    stored = tunings.Tuning(*key, tile, 1.0, "3.6.0", templating.kernel_hash(family, stage))
    assert "gluon" not in tile and takes_gluon(TRIMUL, {stored.key: stored}) == [False]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (TRIMUL | {"targets": ["b200"]}, "gluon needs sm_90"),
        (TRIMUL | {"dim": 768}, "gluon needs dim"),
        (TRIMUL | {"compute_dtype": "fp32"}, "16-bit compute_dtype"),
        (FP8 | {"scale_rows": 1}, "scale_rows of at least 128"),
        (INT4 | {"weights": "fp8", "group_size": 0, "k": 1000}, "multiple of 16"),
        (LAYER, "gluon needs quantized weights"),
        (LAYER | {"weights": "int4", "act_order": True}, "without act_order"),
        (LATENT | {"page_size": 32}, "that 64 divides"),
        (PREFILL | {"head_dim": 96}, "a head_dim of 64, 128 or 256"),
    ],
)
def test_a_pin_that_it_cannot_serve_is_refused(entry, reason):
    with pytest.raises(KgenError, match=reason):
        takes_gluon(entry | PINNED)


@pytest.fixture
def tiny(write_kernel):
    return write_kernel(**INT4 | {"n": 32, "k": 64})


@pytest.mark.slow
def test_the_report_says_that_it_was_only_compiled(tiny, without_a_gpu):
    report = without_a_gpu.verify(tiny, Options())
    lines = tiny.path.read_text().splitlines()
    assert report.passed and not any("gl." in lines[line - 1] for line in report.unexecuted)
    assert [c.name for c in report.checks if c.detail == ONLY_COMPILED] == ["gluon_kernel"]


def test_an_unknown_triton_takes_the_plain_kernel_and_is_reported(tiny, compiler_worker):
    edit(tiny.path, "_KNOWS_GLUON = triton.__version__", '_KNOWS_GLUON = "4.0"')
    launched, reasons = set(), set()
    for event in compiler_worker.stream(perform, Job(tiny, "compiled", H100, Options(), "sm_90")):
        launched |= getattr(event, "kernels", set())
        reasons.add(getattr(event, "detail", None))
    assert "gemm_kernel" in launched and "gluon_kernel" not in launched
    assert NEEDS_KNOWN_TRITON in reasons


def test_no_mutant_touches_it(tiny):
    tree = ast.parse(tiny.path.read_text())
    inside = {node for each in tree.body if is_gluon_function(each) for node in ast.walk(each)}
    changed = {node for node, _ in mutation._in_device_code(tree)}
    assert inside and changed and inside.isdisjoint(changed)


def test_a_copy_before_the_dependent_launchs_wait_is_a_fault():
    copy = "ttng.async_tma_copy_global_to_local %a_tma[%c0] %slot, %full"
    assert "can reach" in waiting.fault(f"{copy}\ngriddepcontrol.wait")
    assert waiting.fault(f"griddepcontrol.wait\n{copy}") is None


@needs_hopper
def test_one_differing_call_in_ten_thousand_is_found():
    calls = iter(range(2 * gluon.LAUNCHES))
    with pytest.raises(MismatchError, match="1 of 10,000"):
        gluon.check_beside_a_busy_stream(lambda: torch.ones(8).cuda() + (next(calls) == 7000))


@needs_hopper
def test_a_kernel_that_does_not_end_in_time_fails(tiny):
    """It sleeps for most of a minute and then ends by itself, so no GPU is left hanging."""
    sleep = 'gl.inline_asm_elementwise("nanosleep.u32 1000000;", "=r", [], gl.int32, False, 1)'
    start = "    gl.warp_specialize(\n"
    edit(tiny.path, start, f"    for _ in range(50_000):\n        {sleep}\n{start}")
    with Verifier(timeout=20) as verifier:
        report = verifier.verify(tiny, Options(only="1300 rows", fail_fast=True))
    assert "hung" in report.failures[0].detail
