"""A random valid spec gives good code. Anything else is refused cleanly."""

import ast

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import assert_passes_ruff

from kgen import KgenError, families
from kgen.codegen.render import render_all
from kgen.kit import fields
from kgen.specs import spec

DTYPES = st.sampled_from(["bf16", "fp16", "fp32"])
EPS = st.sampled_from([1e-5, 1e-6, 1e-12, 0.01])
NORM = {"hidden_size": st.integers(1, 20_000), "dtype": DTYPES, "weight_dtype": DTYPES, "eps": EPS}
RMS = NORM | {"weight_offset": st.integers(0, 1), "rounding": st.sampled_from(["float32", "llama"])}
HEADS = {
    "heads": st.sampled_from([6, 12, 30]),
    "kv_heads": st.sampled_from([1, 2, 3, 6]),
    "head_dim": st.integers(4, 128).map(lambda half: 2 * half),
    "dtype": DTYPES,
    "rope": st.sampled_from(["halves", "pairs"]),
    "qk_norm": st.sampled_from(["none", "head", "all"]),
}

# Each family's parameters, at sizes that the interpreter can afford, and a case to run.
VALID = {
    "rmsnorm": (
        RMS
        | {"out_dtype": DTYPES, "coerce": st.booleans()}
        | {"epilogue": st.sampled_from(["none", "add"])},
        "normal",
    ),
    "layernorm": (NORM | {"out_dtype": DTYPES, "coerce": st.booleans()}, "normal"),
    "fused_add_rmsnorm": (
        RMS | {"residual": st.sampled_from(["discard", "return", "inplace"])},
        "normal",
    ),
    "gemm": (
        {
            "n": st.integers(1, 200).map(lambda half: 2 * half),
            "k": st.integers(1, 700),
            "dtype": DTYPES,
            "bias": st.booleans(),
            "epilogue": st.sampled_from(["none", "gelu", "silu", "silu_mul", "add", "gelu_mul"]),
            "prologue": st.sampled_from(["none", "rmsnorm"]),
            "batch_invariant": st.booleans(),
        },
        "normal",
    ),
    "rope": (HEADS | {"rotary_dim": st.sampled_from([2, 6, 8])}, "normal"),
    "decode_attention": (
        HEADS
        | {"append": st.just(True), "page_size": st.sampled_from([0, 1, 5, 16])}
        | {"query_scales": st.booleans(), "early_loads": st.booleans()},
        "normal",
    ),
    "prefill_attention": (
        {name: HEADS[name] for name in ("heads", "kv_heads", "head_dim", "dtype")}
        | {"page_size": st.sampled_from([16, 128])},
        "normal",
    ),
    "lora": (
        {
            "k": st.integers(1, 2000),
            "rank": st.integers(1, 256),
            "adapters": st.integers(1, 4),
            "dtype": DTYPES,
            "weight_dtype": DTYPES,
            "prologue": st.sampled_from(["none", "rmsnorm"]),
        },
        "several blocks of rows",
    ),
    "gated_delta_net": (
        {
            "key_heads": st.integers(1, 2),
            "value_heads": st.sampled_from([2, 6]),
            "key_dim": st.sampled_from([16, 32]),
            "value_dim": st.sampled_from([16, 32, 64]),
            "taps": st.integers(2, 8),
            "dtype": DTYPES,
            "layout": st.sampled_from(["split", "interleaved"]),
            "early_loads": st.booleans(),
        },
        "offset mean",
    ),
    "linear_cross_entropy": (
        {
            "hidden_size": st.integers(1, 100),
            "vocab_size": st.integers(1, 5000),
            "dtype": DTYPES,
            "bias": st.booleans(),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "label_smoothing": st.sampled_from([0, 0.1]),
            "softcap": st.sampled_from([0, 30]),
            "name": st.integers(0, 999).map("loss{}".format),
        },
        "gradients: normal",
    ),
    "quantized_gemm": (
        {
            "n": st.integers(1, 100).map(lambda count: 2 * count),
            "k": st.integers(1, 12).map(lambda count: 32 * count),
            "dtype": st.sampled_from(["bf16", "fp16"]),
            "weights": st.sampled_from(["int4", "int8", "fp8"]),
            "group_size": st.sampled_from([0, 32, 128]),
            "bias": st.booleans(),
            "epilogue": st.sampled_from(["none", "gelu", "silu_mul", "add"]),
            "prologue": st.sampled_from(["none", "rmsnorm"]),
            "early_loads": st.booleans(),
        },
        "normal",
    ),
    "sampling": ({"vocab_size": st.integers(1, 20_000), "dtype": DTYPES}, "normal"),
    "trimul": (
        {
            "dim": st.integers(32, 200),
            "hidden_dim": st.integers(32, 70),
            "dtype": DTYPES,
            "direction": st.sampled_from(["outgoing", "incoming"]),
            "gate": st.sampled_from(["hidden", "output"]),
            "bias": st.booleans(),
        },
        "NaN and infinity",
    ),
    "triangle_attention": (
        {
            "dim": st.integers(32, 256),
            "heads": st.integers(1, 5),
            "head_dim": st.integers(8, 64),
            "dtype": DTYPES,
            "node": st.sampled_from(["starting", "ending"]),
            "transpose_bias": st.booleans(),
            "bias": st.booleans(),
        },
        "normal",
    ),
    "transition": (
        {
            "dim": st.integers(2, 256),
            "hidden_dim": st.integers(1, 300),
            "dtype": DTYPES,
            "activation": st.sampled_from(["swiglu", "relu"]),
            "bias": st.booleans(),
        },
        "normal",
    ),
    "moe": (
        {
            "hidden_size": st.integers(1, 4).map(lambda count: 32 * count),
            "intermediate_size": st.integers(1, 3).map(lambda count: 32 * count),
            "experts": st.integers(4, 20),
            "top_k": st.integers(1, 4),
            "dtype": st.sampled_from(["bf16", "fp16"]),
            "weights": st.sampled_from(["plain", "fp8", "int4", "int8"]),
            "renormalize": st.booleans(),
            "shared_expert": st.booleans(),
        },
        "normal",
    ),
    "router": (
        {
            "hidden_size": st.integers(1, 300),
            "experts": st.integers(2, 20).map(lambda count: 4 * count),
            "top_k": st.integers(1, 4),
            "dtype": DTYPES,
            "rounding": st.sampled_from(["float32", "llama"]),
            "scoring": st.sampled_from(["softmax", "sigmoid"]),
            "groups": st.sampled_from([2, 4]),
            "top_groups": st.just(2),
        }
        | dict.fromkeys(("input_scales", "bias", "round_logits", "choice_bias"), st.booleans())
        | dict.fromkeys(("renormalize", "expert_scales"), st.booleans()),
        "normal",
    ),
    "latent_attention": (
        {
            "heads": st.integers(1, 6),
            "kv_rank": st.sampled_from([16, 32]),
            "nope_dim": st.integers(1, 40),
            "rope_dim": st.sampled_from([16, 32]),
            "value_dim": st.integers(1, 40),
            "dtype": DTYPES,
            "page_size": st.sampled_from([0, 16, 48]),
            "rope": st.sampled_from(["halves", "pairs"]),
            "query_scales": st.booleans(),
            "early_loads": st.booleans(),
        },
        "normal",
    ),
    "mamba2": (
        {
            "heads": st.sampled_from([2, 6]),
            "head_dim": st.sampled_from([16, 32]),
            "state_size": st.sampled_from([16, 32]),
            "groups": st.integers(1, 2),
            "norm_groups": st.integers(1, 2),
            "taps": st.integers(2, 8),
            "conv_bias": st.booleans(),
            "dtype": DTYPES,
            "early_loads": st.booleans(),
        },
        "offset mean",
    ),
    "short_conv": (
        {
            "channels": st.integers(1, 300),
            "taps": st.integers(2, 8),
            "dtype": DTYPES,
            "early_loads": st.booleans(),
        },
        "offset mean",
    ),
    "circuit": (
        {
            "hidden_size": st.integers(8, 300),
            "head_dim": st.sampled_from([8, 16, 32]),
            "lags": st.integers(1, 4),
        },
        "NaN and infinity",
    ),
}
SEEDED = settings(
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of kernels
    suppress_health_check=list(HealthCheck),
)


def entries(family):
    return st.fixed_dictionaries(VALID[family][0])


@pytest.mark.parametrize("family", families.built_in())
def test_a_valid_spec_passes_ruff(family, write_kernel, tmp_path):
    @settings(SEEDED, max_examples=30)
    @given(entries(family), st.lists(st.sampled_from(["a100", "h100", "b200", "mi300x"])))
    def render(entry, targets):
        write_kernel(family, **entry, targets=targets)

    render()
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize("family", families.built_in())
def test_a_valid_spec_compiles_and_matches_its_reference(
    family, write_kernel, assert_verifies, pytestconfig
):
    @settings(SEEDED, max_examples=5 if pytestconfig.getoption("--slow") else 2)
    @given(entries(family))
    def verify(entry):
        report = assert_verifies(write_kernel(family, **entry), only=VALID[family][1])
        assert len(report.proved) == 2 or report.proved == ["gpu"]

    verify()


SCALARS = st.one_of(
    st.integers(),
    st.integers(0, 40).map(lambda power: 2**power),
    st.floats(),
    st.text(max_size=8),
    st.booleans(),
    st.none(),
)
JUNK = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)
)


@pytest.mark.parametrize("family", families.built_in())
def test_any_other_spec_is_python_or_one_clear_line(family):
    found = families.find(family)
    keys = [*fields.fields_of(found.parameters_type), "name", "targets", "tile", "family"]
    tile_keys = [key for tile in found.tile_types for key in fields.fields_of(tile)]
    pins = st.dictionaries(
        st.sampled_from(tile_keys), st.integers(0, 9).map(lambda p: 2**p) | SCALARS, max_size=2
    )

    @settings(SEEDED, max_examples=100)
    @given(entries(family), pins, st.dictionaries(st.sampled_from(keys), JUNK, max_size=1))
    def render(entry, tile, junk):
        try:
            kernel = spec.parse({"family": family, **entry, "tile": tile, **junk})
            ast.parse(render_all([kernel], {}).texts[kernel.file_name])
        except KgenError as error:
            assert len(str(error).splitlines()) == 1

    render()
