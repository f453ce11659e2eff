"""Files that users keep must open whole in every later release. Never edit those in `stored`."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_passes_ruff, edit

from kgen.codegen import tunings
from kgen.kit import fields
from kgen.runtime import loader
from kgen.specs import header, manifest
from kgen.workspace.project import Kernel

STORED = ROOT / "tests/stored/format-1"
SECOND = ROOT / "tests/stored/format-2"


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
def test_a_generated_file_verifies(path, assert_verifies, pytestconfig):
    is_cut_short = path.stem == "circuit" and not pytestconfig.getoption("--slow")  # four minutes
    assert_verifies(
        Kernel(header.read(path), path), only="NaN and infinity" if is_cut_short else None
    )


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
def test_a_family_without_a_signature(kgen, assert_verifies, device, tmp_path):
    """It fills the base blocks, uses the shared macros, and calls `_launch`."""
    shutil.copytree(STORED / "kgen_families", "kgen_families")
    path = Path(kgen("render", "shift", "--width", 24, "--dtype", "fp32").stdout.strip())
    path = path.resolve()
    assert_verifies(Kernel(header.read(path), path))
    assert_passes_ruff(tmp_path / "generated")
    x = torch.randn(3, 24, device=device)
    assert torch.equal(loader.load_file(path).run(x), x - x.amax(1, keepdim=True))


def test_the_other_shared_macros(kgen, device):
    shutil.copytree(STORED / "kgen_families", "kgen_families")
    macros = "{{ arguments.check_writable() }}\n\n{{ arguments.compute_device() }}\n\n"
    macros += '{% include "shared/multiprocessors.py.jinja" %}\n\n\n{{ arguments.check('
    edit(Path("kgen_families/shift/shift.py.jinja"), "{{ arguments.check(", macros)
    module = loader.load_file(Path(kgen("render", "shift", "--width", 24).stdout.strip()))
    x = torch.ones(4, device=device)
    assert module._compute_device(x) == x.device and module._multiprocessors(x.device) > 0
    with pytest.raises(ValueError, match="out overlaps x"):
        module._check_writable("out", x[1:], x=x)


@pytest.mark.parametrize(
    "line", (STORED / "names.txt").read_text().splitlines(), ids=lambda line: line.split()[0]
)
def test_a_module_has_the_names_that_it_had(line):
    module, *names = line.split()
    imported = importlib.import_module(module)
    assert [name for name in names if not hasattr(imported, name)] == []


def test_a_moved_module_is_the_one_that_replaced_it():
    script = """
import kgen.verify.interpreter.bounds, kgen.runtime.interpreter.bounds
from kgen import KgenError, errors
from kgen.families.trimul.arguments import Arguments
from kgen.tensors import Tensors
assert kgen.verify.interpreter.bounds is kgen.runtime.interpreter.bounds
assert errors.KgenError is KgenError
parameters = kgen.spec.parse({"family": "trimul"}).parameters
assert Arguments(3, (2,)).make(parameters, Tensors("cpu"))["x"].shape == (2, 3, 3, 128)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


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
