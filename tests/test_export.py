"""`kgen export`, against flashinfer-bench's own schema."""

from pathlib import Path

import pytest
from support import assert_refused, import_peer


@pytest.mark.parametrize(
    ("options", "definition"),
    [
        ("rmsnorm --hidden-size 128 --eps 1e-6", "rmsnorm_h128"),
        ("fused_add_rmsnorm --hidden-size 4096", "fused_add_rmsnorm_h4096"),
        ("gemm --n 4096 --k 14336 --dtype fp16", "gemm_n4096_k14336"),
    ],
)
def test_the_schema_accepts_it(options, definition, kgen):
    schema = import_peer("flashinfer_bench.data.solution")
    source = Path(kgen("render", *options.split(), "--name", "k").stdout.strip())
    assert kgen("export", "k", "--to", "flashinfer-bench").stdout == "k.json\n"
    solution = schema.Solution.model_validate_json(Path("k.json").read_text())
    assert solution.definition == definition
    assert solution.get_entry_source().content == source.read_text()
    assert (solution.get_entry_symbol(), solution.spec.destination_passing_style) == ("run", False)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("layernorm --hidden-size 8", "defines only"),
        ("fused_add_rmsnorm --hidden-size 8 --residual inplace", "residual = discard"),
        ("rmsnorm --hidden-size 8 --dtype fp16", "dtype = bfloat16"),
    ],
)
def test_a_kernel_that_computes_something_else_is_refused(options, word, kgen):
    kgen("render", *options.split(), "--name", "k")
    assert_refused(kgen("export", "k", "--to", "flashinfer-bench"), word)
    assert kgen("export", "k", "--to", "flashinfer-bench", "--definition", "own").exit_code == 0


def test_it_replaces_only_its_own_export(kgen):
    kgen("render", "rmsnorm", "--hidden-size", 8, "--name", "k")
    command = ("export", "k", "--to", "flashinfer-bench")
    assert kgen(*command).exit_code == kgen(*command).exit_code == 0
    Path("k.json").write_text("{}")
    assert_refused(kgen(*command), "left alone")
    assert Path("k.json").read_text() == "{}"
