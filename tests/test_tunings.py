"""The tunings file."""

import dataclasses
import json
from pathlib import Path

import pytest
from support import assert_refused

from kgen import jit
from kgen.codegen import templating, tunings
from kgen.specs import spec

TUNING = tunings.Tuning(
    "rmsnorm",
    {"hidden_size": 8, "dtype": "bfloat16", "weight_dtype": "bfloat16", "out_dtype": "bfloat16"},
    "h100",
    "norm",
    None,
    {"block_rows": 2, "num_warps": 1, "pdl": True},
    1.5,
    "3.6.0",
    "0123456789ab",
)
TEXT = json.dumps({"format": 1, "tunings": [vars(TUNING)]}, indent=1)
PATH = Path("kgen.tunings.json")


def test_saving_merges_and_sorts(tmp_path):
    others = [dataclasses.replace(TUNING, family="unknown", bucket=b) for b in (None, 128, 16)]
    faster = dataclasses.replace(TUNING, time_us=1.0)
    tunings.save(tmp_path / "a.json", [TUNING, *others])
    tunings.save(tmp_path / "a.json", [faster])
    tunings.save(tmp_path / "b.json", [*reversed(others), faster])
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    assert list(tunings.read(tmp_path / "a.json").values()) == [faster, *reversed(others)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ('{\n "format"', '\ufeff{"Format"'),
        ("bfloat16", "BF16"),
        ("h100", "sm_90"),
        ('"format": 1', '"format": "1"'),
        ('"hidden_size": 8', '"hidden_size": 8.0'),
        ("rmsnorm", "RMSNorm"),
        ('"hidden_size": 8', '"hidden-size": "8"'),
    ],
)
def test_other_spellings_mean_the_same(old, new, tmp_path):
    assert old in TEXT
    (tmp_path / "t.json").write_bytes(TEXT.replace(old, new).encode())
    assert tunings.read(tmp_path / "t.json") == {TUNING.key: TUNING}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (' "tunings"', '<<<<<<< HEAD\n "tunings"', ["line 3", "merge-conflict"]),
        ('"format": 1', '"format": 3', ["format 3", "upgrade"]),
        ("\n}", "", ["not valid JSON"]),
        ('"time_us": 1.5,', "", ["tuning 1", "time_us is missing"]),
        ('"bucket": null', '"bucket": "all"', ["tuning 1", "bucket"]),
    ],
)
def test_a_damaged_file_is_named_and_left_untouched(old, new, words, kgen):
    PATH.write_text(damaged := TEXT.replace(old, new))
    assert_refused(kgen("render", "rmsnorm", "--hidden-size", 8), str(PATH), *words)
    with pytest.raises(ValueError, match=words[-1]):
        tunings.save(PATH, [TUNING])
    assert PATH.read_text() == damaged
    assert not Path("generated").exists()


def test_a_stored_tile_is_validated_like_a_typed_one(kgen):
    PATH.write_text(TEXT.replace('"num_warps": 1', '"num_warps": "1); import os"'))
    assert_refused(kgen("render", "rmsnorm", "--hidden-size", 8), "stored tuning", "num_warps")


def rendered_with(kgen, *stored, command="rmsnorm --hidden-size 8"):
    tunings.save(PATH, stored)
    result = kgen("render", *command.split())
    return Path(result.stdout.strip()).read_text(), result.stderr


TUNED = "block_rows=2, num_warps=1, pdl=True),  # tuned"


def test_a_tuning_from_before_a_parameter_serves_that_parameters_default(kgen):
    older = {name: value for name, value in TUNING.parameters.items() if name != "out_dtype"}
    stored = dataclasses.replace(TUNING, parameters=older)
    assert TUNED in rendered_with(kgen, stored)[0]
    assert TUNED not in rendered_with(kgen, command="rmsnorm --hidden-size 8 --out-dtype fp32")[0]


@pytest.mark.parametrize(
    ("changes", "is_used", "words"),
    [
        ({"bucket": 512}, True, "bucket 512 now serves the bucket null"),
        ({"tile": {**TUNING.tile, "swizzle": 4}}, True, "sets swizzle, which tiles no longer have"),
        ({"family": "rms_norm"}, False, "there is no family 'rms_norm'"),
        ({"stage": "gone"}, False, "stage gone are not used"),
        ({"parameters": {**TUNING.parameters, "gone": 1}}, False, "is not tuned by gone"),
        ({"parameters": {**TUNING.parameters, "eps": 1e-5}}, False, "is not tuned by eps"),
        ({"tile": {**TUNING.tile, "num_warps": 32}, "gpu": "mi300x"}, False, "at most 16"),
    ],
)
def test_a_tuning_that_no_longer_fits_is_reported(changes, is_used, words, kgen):
    command = "rmsnorm --hidden-size 8 --target h100 --target mi300x"
    text, warnings = rendered_with(kgen, dataclasses.replace(TUNING, **changes), command=command)
    assert (TUNED in text) == is_used and words in warnings


def test_tunings_of_other_families_are_reported_only_if_there_is_no_such_family(kgen):
    kgen("new", "shift")
    stored = [dataclasses.replace(TUNING, family=name) for name in ("shift", "layernorm", "gone")]
    warnings = rendered_with(kgen, *stored)[1]
    assert warnings.count("not used") == 1 and "there is no family 'gone'" in warnings


def test_a_check_and_the_jit_report_an_unknown_family_too(kgen):
    kgen("init")
    tunings.save(PATH, [dataclasses.replace(TUNING, family="gone")])
    assert "there is no family 'gone'" in kgen("render", "--check").stderr
    with pytest.warns(UserWarning, match="there is no family 'gone'"):
        jit("rmsnorm", hidden_size=8, name="beside_an_unknown_family")


def test_a_bucket_that_is_gone_yields_to_one_that_exists(kgen):
    gone = dataclasses.replace(TUNING, bucket=512, tile={**TUNING.tile, "num_warps": 2})
    text, warnings = rendered_with(kgen, gone, TUNING)
    assert TUNED in text and "bucket 512 is not used" in warnings


def test_each_stage_has_its_own_hash():
    kernel = spec.parse({"family": "trimul"})
    front, back = (templating.kernel_hash(kernel.family, stage) for stage in kernel.stages)
    assert front != back
