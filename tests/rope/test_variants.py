"""Every branch of the RoPE templates is well formatted, and verifies."""

from itertools import product
from unittest import mock

import pytest
import torch
from support import assert_passes_ruff, assert_refused

VARIANTS = {
    "rope of a part": {
        "family": "rope",
        "heads": 14,
        "kv_heads": 2,
        "head_dim": 80,
        "rotary_dim": 48,
        "qk_norm": "all",
    },
    "rope of pairs": {
        "family": "rope",
        "heads": 3,
        "head_dim": 16,
        "rope": "pairs",
        "qk_norm": "head",
        "weight_offset": 1,
        "dtype": "fp32",
    },
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


def test_queries_between_gates_are_not_copied(load_kernel, device):
    module = load_kernel("rope", heads=3, kv_heads=1, head_dim=16, dtype="fp32")
    gated, k, _ = torch.randn(2, 5, 128, device=device).split([96, 16, 16], -1)
    q, angles = gated.unflatten(-1, (3, 2, 16))[..., 0, :], torch.randn(2, 5, 8, device=device)
    others = (k.unsqueeze(-2), angles.cos(), angles.sin())
    with mock.patch.object(module, "_launch", wraps=module._launch) as launch:
        results = module.run(q, *others)
    assert launch.call_args.args[3][0].data_ptr() == q.data_ptr()
    torch.testing.assert_close(results, module.run(q.contiguous(), *others))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    sizes = [{"heads": 256, "kv_heads": 128, "head_dim": 256}, {"heads": 2, "head_dim": 80}]
    gpus, dtypes = [{"targets": []}, {}], [{"dtype": "fp32"}, {}]
    norms = [{}, {"qk_norm": "head"}, {"qk_norm": "all", "weight_offset": 1}]
    turns = [{"rope": "halves"}, {"rope": "pairs", "rotary_dim": 16}]
    for number, tables in enumerate(product(sizes, gpus, dtypes, norms, turns)):
        entry = {key: value for table in tables for key, value in table.items()}
        write_kernel("rope", name=f"k{number}", **entry)
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("rope --heads 2 --head-dim 16 --rotary-dim 18", "rotary_dim"),
        ("rope --heads 2 --head-dim 15", "rotary_dim"),
        ("rope --heads 2 --head-dim 16 --eps 0.1", "qk_norm"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(options, word, kgen):
    assert_refused(kgen("render", *options.split()), word)
