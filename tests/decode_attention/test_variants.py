"""Every branch of the decode attention templates is well formatted, and verifies."""

from itertools import product

import pytest
from mutation import assert_a_case_tells
from support import (
    assert_keeps_its_contract,
    assert_passes_cases,
    assert_passes_ruff,
    assert_refused,
)

FUSED = {"family": "decode_attention", "append": True}
VARIANTS = {
    "pages of one": {
        "family": "decode_attention",
        "heads": 16,
        "kv_heads": 4,
        "head_dim": 64,
        "page_size": 1,
    },
}
SLOW_VARIANTS = {
    "14 heads on 2": FUSED
    | {
        "heads": 14,
        "kv_heads": 2,
        "head_dim": 96,
        "rope": "halves",
        "qk_norm": "head",
        "query_scales": True,
        "output_gate": True,
        "early_loads": True,
    },
    "pages of 16, fused": FUSED
    | {
        "heads": 4,
        "head_dim": 80,
        "page_size": 16,
        "rope": "pairs",
        "rotary_dim": 40,
        "qk_norm": "all",
        "dtype": "fp16",
    },
    "a page table": FUSED
    | {"heads": 4, "kv_heads": 2, "head_dim": 24, "rope": "halves", "early_loads": True}
    | {"page_size": 32, "page_table": True},
    "drafts": FUSED
    | {"heads": 4, "kv_heads": 2, "head_dim": 24, "rope": "halves", "qk_norm": "all"}
    | {"page_size": 16, "page_table": True, "early_loads": True, "drafts": True},
    "wide heads": FUSED | {"heads": 8, "kv_heads": 4, "head_dim": 256, "dtype": "fp32"},
    "gates, one norm": FUSED | {"heads": 4, "head_dim": 16, "qk_norm": "all", "output_gate": True},
    "one key head": {"family": "decode_attention", "heads": 71, "kv_heads": 1, "head_dim": 64},
}


@pytest.mark.kernels
@pytest.mark.parametrize(
    "entry",
    [
        *(pytest.param(entry, id=name) for name, entry in VARIANTS.items()),
        *(pytest.param(e, id=name, marks=pytest.mark.slow) for name, e in SLOW_VARIANTS.items()),
    ],
)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.kernels
def test_the_fused_attention_verifies_on_its_first_case(write_kernel, assert_verifies):
    assert_verifies(write_kernel(**SLOW_VARIANTS["14 heads on 2"]), only="normal")


@pytest.mark.kernels
def test_a_page_table_keeps_its_contract(write_kernel, device):
    assert_keeps_its_contract(write_kernel(**SLOW_VARIANTS["a page table"]), device)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("head_dim", [32, 128, 256])
@pytest.mark.parametrize("page_size", [16, 128])
def test_a_page_tables_tiles_fit_every_target(dtype, head_dim, page_size, write_kernel):
    sizes = {"heads": 32, "kv_heads": 4, "head_dim": head_dim, "page_size": page_size}
    kernel = write_kernel("decode_attention", dtype=dtype, page_table=True, **sizes)
    assert "page_table" in kernel.path.read_text()


@pytest.mark.parametrize("head_dim", [128, 256, 512])
def test_a_few_rows_leave_the_gemvs_their_cache(head_dim, load_kernel):
    """Two blocks of keys and two of values take at most 64 KiB."""
    sizes = {"heads": 24, "kv_heads": 4, "head_dim": head_dim, "page_size": 128}
    _, tile = load_kernel("decode_attention", page_table=True, **sizes).TILES["h100"][0]
    assert tile.num_stages == 3 and 4 * tile.block_t * head_dim * 2 <= 2**16


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    sizes = [{"heads": 256, "kv_heads": 128, "head_dim": 256}, {"heads": 2, "head_dim": 80}]
    gpus, dtypes = [{"targets": []}, {}], [{"dtype": "fp32"}, {}]
    norms = [{}, {"qk_norm": "head"}, {"qk_norm": "all", "weight_offset": 1}]
    turns = [{"rope": "halves"}, {"rope": "pairs", "rotary_dim": 16}]
    fused = [{"append": True, **a, **b} for a in norms for b in [{}, *turns]]
    fused += [{}, {"append": True, "rope": "halves", "query_scales": True, "early_loads": True}]
    fused += [{"append": True, "rope": "halves", "qk_norm": "head", "output_gate": True}]
    pages = [{"page_size": n} for n in (0, 1, 4096)]
    with_table = product(sizes, gpus, fused[-3:], [{"page_size": 16, "page_table": True}])
    for number, tables in enumerate([*product(sizes, gpus, dtypes, fused, pages), *with_table]):
        entry = {key: value for table in tables for key, value in table.items()}
        write_kernel("decode_attention", name=f"k{number}", **entry)
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("decode_attention --heads 3 --kv-heads 2 --head-dim 16", "kv_heads"),
        ("decode_attention --heads 2 --head-dim 16 --k-eq-v", "append"),
        ("decode_attention --heads 2 --head-dim 16 --append --v-norm", "qk_norm"),
        ("decode_attention --heads 2 --head-dim 16 --append --gates-last", "output_gate"),
        ("decode_attention --heads 2 --head-dim 16 --append --query-scales", "rope"),
        ("decode_attention --heads 2 --head-dim 16 --output-gate", "append"),
        ("decode_attention --heads 2 --head-dim 16 --page-table --page-size 8", "page_size"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(options, word, kgen):
    assert_refused(kgen("render", *options.split()), word)


SINKS = FUSED | {"heads": 2, "kv_heads": 1, "head_dim": 16, "rope": "halves", "sinks": True}
NORMED = SINKS | {"sinks": False, "qk_norm": "head"}
# What Gemma 4, Muse and gpt-oss need, each with the cases that reach what it has of its own.
OPTIONS = {
    "Gemma 4's widest": (NORMED | {"head_dim": 512, "k_eq_v": True, "v_norm": True}, "normal"),
    "another layer's cache": (NORMED | {"append": False}, "a cache that has wrapped around"),
    "gates last": (
        NORMED | {"weightless_norm": True, "output_gate": True, "gates_last": True},
        "normal",
    ),
    "sinks": (SINKS, "rows of no token and of one", "a window"),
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


def test_a_sink_in_each_split_is_caught(write_kernel, device):
    old, new = "if split == 0:  # so", "if split >= 0:  # so"
    assert_a_case_tells(write_kernel(**SINKS), device, "a long row", old, new)
