"""The choice of tiles: heuristics, candidates, pins and the tunings that ship."""

import re
from dataclasses import replace
from itertools import product

import pytest
from support import assert_refused

from kgen.codegen import tiles, tunings
from kgen.families.gemm import cost, shrinking
from kgen.families.gemm.tile import HEIGHTS, LONGEST_STEP, WIDTHS, swaps
from kgen.kit import targets
from kgen.runtime import loader
from kgen.specs import spec
from kgen.tune import tuner

H100 = targets.find("h100")
LLAMA = [(4096, 14336), (4096, 4096), (6144, 4096), (28672, 4096)]


def parsed(**entry):
    return spec.parse({"family": "gemm", **entry})


def choices(**entry):
    return tiles.choose(parsed(**entry), {})["gemm"]["h100"]


@pytest.mark.parametrize(("n", "k"), LLAMA)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_llama_ships_tuned(n, k, dtype):
    assert {(c.origin, c.stale) for c in choices(n=n, k=k, dtype=dtype)} == {("tuned", False)}


@pytest.mark.parametrize(
    ("parts", "k"), [((8192, 4096, 32, 32), 4096), ((10240, 6144, 48, 48), 5120)]
)
def test_narrow_parts_start_no_further_wave(parts, k, load_kernel):
    entry = {"n": sum(parts), "k": k, "parts": 4}
    count = load_kernel("gemm", **entry)._count_tiles
    for choice in choices(**entry):
        if not choice.tile.persistent:
            whole, cut = (count(choice.tile, choice.limit, each) for each in ((sum(parts),), parts))
            assert -(-cut // H100.multiprocessors) == -(-whole // H100.multiprocessors), choice


def test_a_bias_shares_the_tuning_and_a_gate_has_its_own():
    plain = choices(n=28672, k=4096)
    assert choices(n=28672, k=4096, bias=True, epilogue="gelu") == plain
    gated = choices(n=28672, k=4096, epilogue="silu_mul")
    assert gated != plain and {choice.origin for choice in gated} == {"tuned"}


@pytest.mark.parametrize("target", [gpu.name for gpu in targets.GPUS])
def test_every_heuristic_fits(target):
    sizes = product((2, 50, 576, 128256), (1, 24, 100, 4096))
    for (n, k), dtype, epilogue in product(sizes, ("fp16", "fp32"), ("none", "silu_mul")):
        entry = parsed(n=n, k=k, dtype=dtype, epilogue=epilogue, targets=target)
        assert len(tiles.choose(entry, {})["gemm"][target]) == len(entry.stages[0].buckets)


@pytest.mark.parametrize(("n", "k"), [*LLAMA, (576, 1536), (2, 8), (128256, 4096)])
def test_the_search_stops_early_without_missing_a_better_tile(n, k, monkeypatch):
    (stage,) = parsed(n=n, k=k).stages
    found = [list(stage.candidates(H100, bucket)) for bucket in stage.buckets]
    monkeypatch.setattr(cost.CostModel, "least_us", lambda model, layout: 0)
    assert found == [list(stage.candidates(H100, bucket)) for bucket in stage.buckets]


@pytest.mark.parametrize(
    ("entry", "sides"),
    [
        ({"n": 4096}, {(256, 192), (192, 256)}),
        ({"n": 4096, "epilogue": "silu_mul"}, {(192, 128)}),
        ({"n": 4099}, set()),
    ],
)
def test_the_last_bucket_tries_the_largest_tiles_with_four_stages(entry, sides):
    kernel = parsed(k=4096, **entry)
    (stage,) = kernel.stages
    last = stage.buckets[-1]
    pool = tuner.candidates(kernel, stage, H100, last, stage.heuristic(H100, last))
    found = {(t.block_m, t.block_n, t.num_stages, t.persistent) for t in pool if t.has_extra_block}
    assert found == {(*each, 4, True) for each in sides}


def test_the_last_buckets_tuning_serves_1536_rows_until_they_have_their_own():
    kernel = parsed(n=4096, k=14336)
    key = tunings.key("gemm", kernel.family.tuning_key(kernel.parameters), "h100", "gemm", None)
    shipped = tunings.shipped()[key]
    last = replace(shipped, tile={**shipped.tile, "num_stages": 3})
    own = replace(shipped, tile={**shipped.tile, "num_stages": 2}, bucket=1536)
    for stored, stages in (([last], 3), ([last, own], 2)):
        *_, cut, end = tiles.choose(kernel, {t.key: t for t in stored})["gemm"]["h100"]
        assert (cut.limit, cut.tile.num_stages, end.tile.num_stages) == (1536, stages, 3)


@pytest.mark.parametrize("target", [H100, targets.find("a100")], ids=lambda gpu: gpu.name)
def test_batch_invariant_candidates_never_split(target):
    entry = parsed(n=1024, k=8192, batch_invariant=True, targets=target.name)
    (stage,) = entry.stages
    pool = {
        tile
        for bucket in stage.buckets
        for tile in tuner.candidates(entry, stage, target, bucket, stage.heuristic(target, bucket))
    }
    assert {tile.split_k for tile in pool} == {1}
    assert (len(pool) > 1) == (target == H100)


@pytest.mark.parametrize(
    "pins",
    [
        {"block_m": 64, "num_warps": 4},
        {"block_m": 256},
        {"block_n": 96},
        {"block_n": 256, "num_warps": 4},
        {"block_k": 128},
        {"num_stages": 6},
    ],
    ids=str,
)
def test_a_pin_holds_in_every_bucket(pins):
    for choice in choices(n=4096, k=14336, tile=pins):
        assert {name: getattr(choice.tile, name) for name in pins} == pins


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--n 7 --k 8 --epilogue silu_mul", ["n", "even"]),
        ("--n 64 --k 100 --tile tma=true", ["tma", "16 bytes"]),
        ("--n 64 --k 64 --tile block_m=100", ["block_m", "96, 128"]),
        ("--n 64 --k 64 --tile block_m=96,block_n=96", ["block_n", "power of two"]),
        ("--n 64 --k 64 --tile block_m=256,block_n=256", ["registers"]),
        ("--n 64 --k 64 --tile block_k=512,num_stages=12", ["shared memory"]),
        ("--n 64 --k 64 --batch-invariant --tile split_k=2", ["batch_invariant", "split_k"]),
    ],
)
def test_what_cannot_work_is_refused(options, words, kgen):
    assert_refused(kgen("render", "gemm", *options.split()), *words)


def test_the_kernel_swaps_where_the_tiles_expect_it(write_kernel):
    module = loader.load_file(write_kernel("gemm", n=4096, k=4096).path)
    for sides in product(HEIGHTS, WIDTHS):
        assert module._swaps(*sides) == swaps(*sides)


@pytest.mark.parametrize(("n", "k"), [*LLAMA, (50257, 100), (3584, 18944), (576, 1032)])
def test_smaller_sizes_need_the_same_masks(n, k, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    small = shrinking.affordable(parsed(n=n, k=k).parameters)
    assert small.n * small.k < 2**20
    for width in WIDTHS:
        assert (small.n % width == 0) == (n % width == 0)
    for step in (LONGEST_STEP >> shift for shift in range(7)):
        assert (small.k % step == 0) == (k % step == 0)


@pytest.mark.parametrize("epilogue", ["none", "silu_mul"])
def test_the_kernel_uses_every_descriptor_that_it_is_given(epilogue, write_kernel):
    """Pointers would give the same values, but slowly."""
    text = write_kernel("gemm", n=28672, k=4096, epilogue=epilogue).path.read_text()
    given = re.findall(r"\w+_tma", text.split("def gemm_kernel(")[1].split("):")[0])
    assert len(given) >= 2 and all(text.count(name) >= 2 for name in given)
