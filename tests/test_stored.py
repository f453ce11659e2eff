"""Files that users keep must open whole in every later release. Never edit those in `stored`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_passes_ruff, assert_refused, edit

from kgen.codegen import tunings
from kgen.kit import fields
from kgen.runtime import loader
from kgen.specs import header, manifest
from kgen.workspace import assembly
from kgen.workspace.project import Kernel

STORED = ROOT / "tests/stored/format-1"
SECOND = ROOT / "tests/stored/format-2"
THIRD = ROOT / "tests/stored/format-3"

# The changelog's upgrade step, for the imports that the stored family has.
UPGRADE = {
    "from kgen import ": "from kgen.kit import ",
    "kgen.dtypes": "kgen.kit.dtypes",
    "kgen.family": "kgen.kit.family",
    "kgen.harness": "kgen.kit.harness",
    "kgen.verify.refusals": "kgen.kit.refusals",
}


@pytest.fixture
def upgraded(tmp_path):
    """A project that holds a copy of the stored family, with its imports upgraded."""
    shutil.copytree(STORED / "kgen_families", tmp_path / "kgen_families")
    for path in tmp_path.glob("kgen_families/*/*.py"):
        text = path.read_text()
        for old, new in UPGRADE.items():
            text = text.replace(old, new)
        path.write_text(text)
    return tmp_path


def test_a_manifest():
    settings = manifest.load(STORED / "kgen.toml")
    assert (settings.out.name, settings.tunings.name) == ("kernels", "tiles.json")
    first, second, third, *others = settings.specs
    assert [first.name, second.name] == ["rmsnorm_h128_bf16", "rmsnorm_h4096_bf16"]
    assert [gpu.name for gpu in first.targets] == ["h100", "a100"]
    assert (third.name, third.pins, third.parameters.residual) == (
        "fused",
        {"num_warps": 4},
        "inplace",
    )
    assert [kernel.family.name for kernel in others] == ["layernorm", "gemm", "trimul", "circuit"]


def test_a_tunings_file_is_used_and_survives_a_save(kgen):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    before = tunings.read(Path("tiles.json"))
    assert kgen("render").exit_code == 0
    text = Path("kernels/rmsnorm_h128_bf16.py").read_text()
    assert "block_rows=4, num_warps=1, pdl=True),  # tuned" in text
    tunings.save(Path("tiles.json"), [])
    assert tunings.read(Path("tiles.json")) == before


def test_a_header():
    kernel = header.read(STORED / "header.txt")
    assert header.is_generated((STORED / "header.txt").read_text())
    assert kernel == manifest.load(STORED / "kgen.toml").specs[2]
    assert fields.values_of(kernel.parameters)["eps"] == 1e-6


def test_a_tile_field_keeps_its_earlier_name_in_pins_and_tunings(kgen):
    shutil.copy(STORED / "gemm-tiles.json", "kgen.tunings.json")
    stored = json.loads(Path("kgen.tunings.json").read_text())["tunings"][0]["tile"]
    result = kgen("render", "gemm", "--n", 6144, "--k", 4096)
    _, tile = loader.load_file(Path(result.stdout.strip())).TILES["h100"][0]
    assert list(tile) == list(stored.values()) and "not used" not in result.stderr
    assert header.read(STORED / "generated/qkv.py").pins == {"early_launch": False}


def test_a_tuning_outlives_a_field_of_its_tile_and_gains_a_parameter(kgen):
    shutil.copy(STORED / "trimul-tiles.json", "kgen.tunings.json")
    result = kgen("render", "trimul", "--dtype", "bf16", "--gate", "output")
    tile = loader.load_file(Path(result.stdout.strip())).BACK_TILES["h100"]
    assert (tile.programs, tile.num_stages) == (1, 4) and "not used" not in result.stderr


@pytest.mark.parametrize("path", sorted(STORED.glob("generated/*.py")), ids=lambda path: path.stem)
def test_a_generated_file_verifies(path, assert_verifies, upgraded, pytestconfig):
    is_cut_short = path.stem == "circuit" and not pytestconfig.getoption("--slow")  # four minutes
    kernel = Kernel(header.read(path, upgraded), path)
    assert_verifies(kernel, only="NaN and infinity" if is_cut_short else None)


def test_a_plain_render_upgrades_a_generated_file_and_keeps_its_text(kgen):
    shutil.copytree(STORED / "generated", "generated")
    entry = 'family = "gemm"\nname = "square"\nn = 64\nk = 64\ndtype = "fp32"'
    Path("kgen.toml").write_text(f"[[kernel]]\n{entry}\n")
    result = kgen("render", "--prune")
    assert result.exit_code == kgen("render", "--check").exit_code == 0
    (kept,) = Path("generated").glob("square.py.*.orig")
    assert kept.read_bytes() == (STORED / "generated/square.py").read_bytes()
    assert (
        Path("generated/qkv.py").exists() and "qkv.py is not in the manifest, but" in result.stderr
    )


@pytest.mark.kernels
def test_a_family_without_a_signature(kgen, assert_verifies, device, upgraded):
    """It fills the base blocks, uses the shared macros, and calls `_launch`."""
    path = Path(kgen("render", "shift", "--width", 24, "--dtype", "fp32").stdout.strip())
    path = path.resolve()
    assert_verifies(Kernel(header.read(path), path))
    assert_passes_ruff(upgraded / "generated")
    x = torch.randn(3, 24, device=device)
    assert torch.equal(loader.load_file(path).run(x), x - x.amax(1, keepdim=True))


def test_the_other_shared_macros(kgen, device, upgraded):
    macros = "{{ arguments.check_writable() }}\n\n{{ arguments.compute_device() }}\n\n"
    macros += '{% include "shared/multiprocessors.py.jinja" %}\n\n\n{{ arguments.check('
    edit(upgraded / "kgen_families/shift/shift.py.jinja", "{{ arguments.check(", macros)
    module = loader.load_file(Path(kgen("render", "shift", "--width", 24).stdout.strip()))
    x = torch.ones(4, device=device)
    assert module._compute_device(x) == x.device and module._multiprocessors(x.device) > 0
    with pytest.raises(ValueError, match="out overlaps x"):
        module._check_writable("out", x[1:], x=x)


def test_a_family_that_was_not_upgraded_is_told_which_import_to_change(kgen):
    shutil.copytree(STORED / "kgen_families", "kgen_families")
    assert_refused(kgen("list", "shift"), "shift/__init__.py:8", "kgen.dtypes")


def test_each_present_format_has_a_sample():
    newest = max(header.FORMAT, manifest.FORMAT, tunings.FORMAT)
    assert all((STORED.parent / f"format-{n}").is_dir() for n in range(1, newest + 1))


def test_headers_of_format_2_give_the_kernels_that_they_were_written_for():
    paths = [
        SECOND / n for n in ("generated/norm.py", "attention-header.txt", "experts-header.txt")
    ]
    assert [header.format_of(path.read_text()) for path in paths] == [2] * 3
    assert list(map(header.read, paths)) == list(manifest.load(SECOND / "kgen.toml").specs)


def test_tunings_of_format_2_are_all_used_and_survive_a_save(kgen):
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    result = kgen("render")
    assert result.exit_code == 0 and "not used" not in result.stderr
    tables = {
        "decode_attention": loader.load_file(Path("generated/attention.py")).TILES["h100"],
        "moe": loader.load_file(Path("generated/experts.py")).GATE_UP_TILES["h100"],
    }
    stored = json.loads(Path("kgen.tunings.json").read_text())["tunings"]
    for tuning, bucket in zip(stored, (0, -1, 0), strict=True):
        _, tile = tables[tuning["family"]][bucket]
        assert tuning["tile"].items() <= tile._asdict().items()
    tunings.save(Path("kgen.tunings.json"), [])
    assert json.loads(Path("kgen.tunings.json").read_text())["tunings"] == stored


def test_a_file_of_format_2_verifies_and_is_known_to_be_unedited(assert_verifies):
    path = SECOND / "generated/norm.py"
    assert header.doubt(path.read_text()) is None
    assert_verifies(Kernel(header.read(path), path))


def test_a_folder_of_format_3_verifies_and_is_known_to_be_unedited(assert_verifies):
    paths = sorted(THIRD.glob("generated/*.py"), key=lambda path: path.stem)
    assert list(map(header.read, paths)) == list(manifest.load(THIRD / "kgen.toml").specs)
    assert header.format_of(paths[0].read_text()) == 3
    assert header.doubt(assembly.read(paths[0]).text) is None
    assert_verifies(Kernel(header.read(paths[0]), paths[0]))
