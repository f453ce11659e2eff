"""Buckets that go to torch's own product: their choice, their calls, and what reports say."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_passes_ruff, assert_refused, edit

from kgen.bench.results import OURS, OWN_KERNELS, Limits, Measurement, Result, Row
from kgen.cli.bench import _print as print_bench
from kgen.codegen import templating, tiles, tunings
from kgen.codegen.render import render_all
from kgen.kit import fields, targets
from kgen.runtime import cublas, loader
from kgen.runtime.gpu import Gpu
from kgen.runtime.worker import WorkerDiedError
from kgen.specs import manifest, spec
from kgen.tune import search, tuner
from kgen.tune.job import Dropped, Job, Trying, Won
from kgen.verify.job import Options
from kgen.verify.report import THROUGH_CUBLAS
from kgen.workspace import output
from kgen.workspace.project import Kernel

H100 = targets.find("h100")
N, K = 96, 64
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="runs the H100's tiles",
)


def parsed(**entry):
    return spec.parse({"family": "gemm", "n": N, "k": K, **entry})


def won_by_cublas(*limits):
    """As a tuner of the plain product would store them."""
    kernel = parsed()
    (stage,) = kernel.stages
    key, made = kernel.family.tuning_key(kernel.parameters), []
    for bucket in stage.buckets:
        if bucket.limit in limits:
            tile = fields.stated(replace(stage.heuristic(H100, bucket), cublas=True))
            rest = (1.0, "3.6.0", templating.kernel_hash(kernel.family, stage))
            made.append(tunings.Tuning("gemm", key, "h100", "gemm", bucket.limit, tile, *rest))
    return {tuning.key: tuning for tuning in made}


@pytest.fixture
def write(tmp_path):
    """A file in which cuBLAS has 257 to 320 rows, and more than 1280."""

    def written(**entry):
        kernel = parsed(**entry)
        output.write(tmp_path, render_all([kernel], won_by_cublas(320, None)).texts)
        return Kernel(kernel, tmp_path / kernel.file_name)

    return written


def whole_numbers(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def run(module, *arguments, **keywords):
    """The result, and whether cuBLAS gave it."""
    answers = []
    with loader.steered(module, H100), cublas.watched(module, answers):
        return module.run(*arguments, **keywords), any(answers)


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"dtype": "bf16", "bias": True},
        {"prologue": "rmsnorm", "early_loads": True, "bias": True},
    ],
    ids=str,
)
def test_the_file_says_where_it_calls_cublas(entry, write):
    path = write(**entry).path
    module = loader.load_file(path)
    table = getattr(module, "GEMM_TILES", None) or module.TILES
    rows = [(gpu, *row) for gpu in table for row in table[gpu]]
    handed = [(gpu, limit) for gpu, limit, tile in rows if isinstance(tile, module.Cublas)]
    assert handed == [("h100", 320), ("h100", float("inf"))]
    assert "`Cublas`" in module.__doc__ and "reduced_precision_reduction" in module.__doc__
    assert_passes_ruff(path)


@pytest.mark.parametrize(
    "entry",
    [
        {"epilogue": "add"},
        {"epilogue": "gelu"},
        {"alpha": 2},
        {"tile": {"cublas": False}},
        {"tile": {"pdl": False}},
    ],
    ids=str,
)
def test_other_files_quietly_keep_the_triton_tile(entry):
    kernel, stored = parsed(**entry), won_by_cublas(320)
    rendered = render_all([kernel], stored)
    assert rendered.warnings == []
    assert "cublas" not in rendered.texts[kernel.file_name].partition('"""')[2].lower()
    (choice,) = (c for c in tiles.choose(kernel, stored)["gemm"]["h100"] if c.limit == 320)
    assert choice.origin == ("pinned" if "tile" in entry else "tuned")


@pytest.mark.parametrize(
    "option", ["--epilogue add", "--alpha 2", "--dtype fp32", "--batch-invariant", "--target mi300"]
)
def test_a_pin_is_refused_where_cublas_cannot_serve(option, kgen):
    command = f"render gemm --n 64 --k 64 --tile cublas=true {option}"
    assert_refused(kgen(*command.split()), "cublas needs")


def test_a_models_files_share_their_tile_type_whichever_have_the_flag():
    kernels = [parsed(), parsed(epilogue="add")]
    patcher = manifest.Patcher(())
    texts = render_all(kernels, won_by_cublas(320), patcher).texts
    assert sum(text.count("class Tile(") for name, text in texts.items() if "gemm" in name) == 1


def test_only_whole_calls_of_its_buckets_go_to_cublas(write, device):
    module, B = loader.load_file(write().path), whole_numbers(N, K, device=device)
    for rows, expected in {256: False, 257: True, 320: True, 321: False, 1281: True}.items():
        A = whole_numbers(rows, K, device=device)
        result, taken = run(module, A, B)
        assert taken == expected and torch.equal(result, F.linear(A, B))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_parts_and_biases_write_their_own_columns_of_a_strided_out(dtype, write, device):
    module = loader.load_file(write(bias=True, dtype=str(dtype)).path)
    shapes = (2, 150, K + 8), (N, K), (N,)
    A, B, bias = (whole_numbers(*shape, device=device, dtype=dtype) for shape in shapes)
    buffer = torch.full((2, 150, N + 3), torch.nan, device=device, dtype=dtype)
    weights, biases = ([part.clone() for part in x.split((64, 1, 31))] for x in (B, bias))
    other = torch.bfloat16 if dtype == torch.float16 else torch.float16
    with torch.autocast(device, other):
        _, taken = run(module, A[..., :K], weights, biases, out=buffer[..., 1:-2])
    assert taken and torch.equal(buffer[..., 1:-2], F.linear(A[..., :K], B, bias))
    assert buffer[..., [0, -2, -1]].isnan().all()


def test_float16_accumulation_sends_the_call_to_the_triton_tile(write, device):
    module = loader.load_file(write().path)
    A, B = whole_numbers(300, K, device=device), whole_numbers(N, K, device=device)
    expected = F.linear(A, B)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        result, taken = run(module, A, B)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert not taken and torch.equal(result, expected)


def test_it_runs_under_torch_compile_and_autograd(write, device):
    module, answers = loader.load_file(write(backward=True).path), []
    A, B = whole_numbers(300, K, device=device), whole_numbers(N, K, device=device)
    compiled = torch.compile(module.run, fullgraph=True, dynamic=True, backend="aot_eager")
    with loader.steered(module, H100), cublas.watched(module, answers):
        assert torch.equal(compiled(A, B), F.linear(A, B))
        module.run(A, B.requires_grad_()).sum().backward()
    assert answers == [True, True] and torch.equal(B.grad, A.sum(0).expand(N, K))


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_gets_cublas_only_after_the_thread_has_its_handle(warm, write):
    module, graph = loader.load_file(write().path), torch.cuda.CUDAGraph()
    A, B = whole_numbers(300, K, device="cuda"), whole_numbers(N, K, device="cuda")
    module.warmup() if warm else module.run(A[:1], B)
    with torch.cuda.graph(graph):
        result, taken = run(module, A, B)
    graph.replay()
    assert taken == warm and torch.equal(result, F.linear(A, B))


@pytest.mark.parametrize(
    "entry",
    [
        {"bias": True},
        {"dtype": "bf16", "prologue": "rmsnorm", "early_loads": True, "parts": 4},
    ],
    ids=str,
)
def test_verify_runs_both_ways_and_says_so(entry, write, assert_verifies):
    report = assert_verifies(write(**entry))
    both = {check.name for check in report.checks if check.detail == THROUGH_CUBLAS}
    assert {"257 rows", "1541 rows"} <= both and "256 rows" not in both


def test_a_file_that_pins_it_everywhere_verifies(write, assert_verifies):
    """Every layout and every extreme of the values then comes to torch's product."""
    report = assert_verifies(write(bias=True, tile={"cublas": True, "tma": False}))
    assert any("transposed" in c.name for c in report.checks if c.detail == THROUGH_CUBLAS)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.mm(A, weight.T", "torch.mm(2 * A, weight.T"),
        ("_launch_tiles(tensors, strides, parts, *launch)", "pass"),
    ],
    ids=["in torch's product", "in the Triton tile"],
)
def test_verify_finds_a_fault_on_either_way(old, new, write, verifier):
    kernel = write()
    edit(kernel.path, old, new)
    report = verifier.verify(kernel, Options(only="257 rows"))
    assert [check.tiles for check in report.failures if check.method != "compiled"][:1] == ["h100"]


@pytest.mark.parametrize(
    ("entry", "least"),
    [
        ({}, 320),
        ({"epilogue": "add"}, 0),
        ({"tile": {"cublas": False}}, 0),
        ({"tile": {"pdl": False}}, 0),
    ],
    ids=str,
)
def test_the_tuner_offers_it_large_buckets_but_never_as_a_candidate(entry, least):
    kernel = parsed(**entry)
    (stage,) = kernel.stages
    offered = [b.limit for b in stage.buckets if tuner.tries_cublas(kernel, stage, H100, b)]
    assert offered == [b.limit for b in stage.buckets if least and (b.limit or least) >= least]
    current = replace(stage.heuristic(H100, stage.buckets[-1]), cublas=True)
    pool = tuner.candidates(kernel, stage, H100, stage.buckets[-1], current)
    assert pool and not any(tile.cublas for tile in pool)


@pytest.mark.parametrize(("cublas_us", "wins"), [(98.0, False), (97.0, True)])
def test_it_must_beat_the_best_triton_tile_by_three_percent(cublas_us, wins):
    kernel = parsed()
    (stage,), tables = kernel.stages, tiles.choose(kernel, {})
    bucket = stage.buckets[-1]
    slow, fast = (replace(stage.heuristic(H100, bucket), num_stages=n) for n in (2, 3))

    def race(self, modules, rounds):
        last = (module.TILES["h100"][-1][1] for module in modules)
        return [(cublas_us if type(t).__name__ == "Cublas" else 300 / t.num_stages,) for t in last]

    job = Job(kernel, tables, H100, "gemm", bucket, [slow, fast], False, tries_cublas=True)
    stand_ins = {"cases": mock.Mock(), "timing": mock.Mock(), "gpu_turn": nullcontext}
    with mock.patch.multiple(search, **stand_ins), mock.patch.object(search.Search, "_race", race):
        *_, winner = search.search(job)
    assert winner == Won(replace(fast, cublas=wins), (cublas_us if wins else 100.0,))


@pytest.mark.parametrize("crashes", [False, True])
def test_a_win_is_stored_and_a_crash_leaves_the_triton_tile(crashes, write, tmp_path):
    def stream(perform, job):
        tile = replace(job.candidates[0], cublas=job.tries_cublas)
        yield Trying(tile)
        if crashes and tile.cublas:
            raise WorkerDiedError("crashed")
        yield Won(tile, (1.0,))

    kernel, store = write(), tmp_path / "tunings.json"
    gpu = Gpu("NVIDIA H100", "sm_90", "2.11.0", "3.6.0")
    events = list(tuner.tune(kernel, store, gpu, mock.Mock(stream=stream), up_to=384))
    stored = json.loads(Path(store).read_text())["tunings"]
    assert [t["bucket"] for t in stored if "cublas" in t["tile"]] == [320, 384] * (not crashes)
    assert sum(isinstance(event, Dropped) for event in events) == 2 * crashes
    assert ("Cublas(" in kernel.path.read_text()) != crashes


def test_bench_marks_its_sizes(capsys):
    times = dict.fromkeys((OURS, OWN_KERNELS), Measurement(2.0, 2.0, 2.0, 0))
    rows = [Row("256 rows", 1.0, times), Row("300 rows", 1.0, times, cublas=True)]
    print_bench(Result("mine", Limits(1e6, 1e6), rows), "H100")
    shown = capsys.readouterr().out
    assert "300 rows *" in shown and "256 rows *" not in shown and "to cuBLAS" in shown


@pytest.mark.gpu
def test_bench_times_the_own_kernels_too(write, kgen):
    result = kgen("bench", write().path, "--sizes", "256,300", "--json")
    rows = json.loads(result.stdout)["kernels"][0]["rows"]
    assert [row["cublas"] for row in rows] == [False, True]
    assert list(rows[1]["contenders"]) == [OURS, OWN_KERNELS, "cuBLAS"]
