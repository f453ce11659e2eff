"""A model's folder: each definition is written once, and each kernel is the module that it was."""

import ast
import importlib
import json
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_passes_ruff, assert_refused, edit

from kgen.codegen.render import render_all
from kgen.runtime import loader
from kgen.runtime.gpu import Gpu
from kgen.runtime.sources import Folder
from kgen.specs import header, manifest, spec
from kgen.tune import tuner
from kgen.tune.job import Won
from kgen.workspace import assembly, output, project

MANIFEST = """\
patcher = true
[[kernel]]
family = "rmsnorm"
hidden_size = 64
eps = [1e-5, 1e-3]
dtype = "float32"
"""
FILE, BODY = Path("generated/rmsnorm_h64_fp32.py"), Path("generated/shared/norm.py")
LIBRARY = Path("generated/shared/library.py")
FAULT = ("tl.rsqrt(", "2 * tl.rsqrt(")


@pytest.fixture
def folder(kgen):
    Path("kgen.toml").write_text(MANIFEST)
    assert kgen("render").exit_code == 0


@pytest.fixture
def fresh_import(monkeypatch):
    """Imports a module from a folder on the path, as a new process would."""

    def load(folder, name):
        monkeypatch.syspath_prepend(folder)
        try:
            return importlib.import_module(name)
        finally:
            for known in {name, name.partition(".")[0]}:
                sys.modules.pop(known, None)

    return load


def norm_error(module, device):
    x, weight = torch.randn(3, 64, device=device), torch.randn(64, device=device)
    return (module.run(x, weight) - torch.rms_norm(x, (64,), weight, 1e-5)).abs().max()


def statements(text):
    body = ast.parse(text).body
    return sorted(map(ast.dump, body))


def assert_each_kernel_is_its_standalone_file(specs, folder):
    texts = render_all(specs, {}, manifest.Patcher(())).texts
    output.write(folder, {name: text for name, text in texts.items() if "model/" not in name})
    assert_passes_ruff(folder)
    for name, standalone in render_all(specs, {}).texts.items():
        assert statements(assembly.read(folder / name).text) == statements(standalone), name
        assert loader.load_file(folder / name).__doc__ == ast.get_docstring(
            ast.parse(standalone), clean=False
        )
    return texts


def test_every_built_in_family(tmp_path):
    paths = (ROOT / "pyproject.toml", ROOT / "tests/machine_code/kernels.toml")
    specs = {each.name: each for path in paths for each in manifest.load(path).specs}
    texts = assert_each_kernel_is_its_standalone_file(list(specs.values()), tmp_path)
    assert sum(text.count("\ndef _launch(") for text in texts.values()) == 1
    for path in tmp_path.glob("shared/*.py"):
        assert ast.get_docstring(ast.parse(path.read_text())).count("\n") == 0


def test_the_kernels_of_llama_8b_stay_short_enough_to_review():
    fast = {"dtype": "bf16", "early_loads": True}
    norm, add = {"prologue": "rmsnorm"}, {"epilogue": "add"}
    gemms = [(6144, 4096, norm), (4096, 4096, add), (4096, 14336, add), (128256, 4096, norm)]
    gemms.append((28672, 4096, norm | {"epilogue": "silu_mul"}))
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 128, "rope": "halves"}
    entries = [
        *({"family": "gemm", "n": n, "k": k, **fast, **more} for n, k, more in gemms),
        {"family": "decode_attention", "append": True, **heads, **fast},
        {"family": "rope", **heads},
        {"family": "sampling", "vocab_size": 128256},
    ]
    texts = render_all(map(spec.parse, entries), {}, manifest.Patcher(())).texts
    text = "".join(text for name, text in texts.items() if not name.startswith("model/"))
    assert text.count("\n") <= 3200 and text.count("def _compute_tiles(") == 1


def test_a_family_of_ones_own_keeps_what_cannot_run_first(kgen):
    kgen("new", "mine")
    helpers = "def _scaled(x, by=WIDTH.value):\n    return x * by\n\n\n"  # names a constant
    helpers += "def _ceil_div(a, b):\n    return (a + b - 1) // b\n\n\n"  # hides the library's
    edit(Path("kgen_families/mine/mine.py.jinja"), "def _compute(", f"{helpers}def _compute(")
    entries = [{"family": "mine", "width": width} for width in (24, 30)]
    entries.append({"family": "gemm", "n": 64, "k": 64})
    specs = [spec.parse(entry, root=Path.cwd()) for entry in entries]
    texts = assert_each_kernel_is_its_standalone_file(specs, Path("generated"))
    assert "def mine_kernel" in texts["shared/mine.py"]
    assert loader.load_file(Path("generated", specs[1].file_name))._scaled(1) == 30


@pytest.mark.parametrize("form", ["a package", "a namespace package", "on the path"])
def test_two_folders_in_one_process_do_not_mix(form, folder, fresh_import, device):
    if form == "a package":
        Path("generated/__init__.py").touch()
    shutil.copytree("generated", "other")
    edit(Path("other/shared/norm.py"), *FAULT)
    right, wrong = (
        fresh_import(Path(name).absolute(), FILE.stem)
        if form == "on the path"
        else fresh_import(Path.cwd(), f"{name}.{FILE.stem}")
        for name in ("generated", "other")
    )
    assert norm_error(right, device) < 1e-5 < 0.1 < norm_error(wrong, device)
    assert right._run_operator is not wrong._run_operator


def test_operators_are_named_for_the_shared_text_too(folder, fresh_import):
    def operators():
        found = Folder(Path("generated")).find("rmsnorm", hidden_size=64, dtype="float32")
        imported = fresh_import(Path.cwd(), f"generated.{FILE.stem}")
        return {found.module._run_operator, imported._run_operator}

    before = operators()
    edit(LIBRARY, "import torch\n", "import torch  # edited\n")
    assert len(before) == 1 and len(before | operators()) == 2


def test_a_compiled_call_is_one_operator(folder, device):
    run = loader.load_file(FILE).run
    x, weight = torch.randn(3, 64, device=device), torch.randn(64, device=device)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, weight), run(x, weight))


def test_a_traceback_names_the_real_files(folder):
    with pytest.raises(TypeError) as caught:
        loader.load_file(FILE).run(None, None)
    *_, outer, inner = traceback.extract_tb(caught.tb)
    assert Path(outer.filename) == BODY.absolute() and outer.line.startswith("_check(")
    assert Path(inner.filename) == LIBRARY.absolute() and inner.line.startswith("raise TypeError")


def test_verify_checks_the_shared_text_on_disk_and_names_its_lines(folder, kgen, running_workers):
    edit(BODY, "    if _is_usual(", "    if x is kgen:\n        return 'never'\n    if _is_usual(")
    edit(FILE, "HIDDEN = ", "kgen = object()\nHIDDEN = ")
    result = kgen("verify", FILE, "--no-gpu", "--json")
    (report,) = json.loads(result.stdout)["files"]
    line = BODY.read_text().split("\n").index("        return 'never'") + 1
    assert report["passed"] and line in report["unexecuted_shared_lines"]["shared/norm.py"]

    kgen("render")
    edit(BODY, *FAULT)
    result = kgen("verify", FILE, "--no-gpu", "--fail-fast")
    assert result.exit_code == 1 and f"{FILE} is stale" in result.stderr


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (BODY.unlink, "shared/norm.py: cannot read it"),
        (lambda: edit(BODY, "def run(", "def run(("), "norm.py, line"),
        (lambda: edit(FILE, "read_bytes()", "read_bytes()[:9]"), "was edited; run `kgen render`"),
    ],
)
def test_export_says_which_file_is_spoiled(spoil, words, folder, kgen):
    spoil()
    assert_refused(kgen("export", FILE, "--to", "flashinfer-bench", "--definition", "d"), words)


def test_an_export_is_one_standalone_file(folder, kgen, device):
    assert kgen("export", FILE, "--to", "flashinfer-bench", "--definition", "d").exit_code == 0
    text = json.loads(Path(f"{FILE.stem}.json").read_text())["sources"][0]["content"]
    shutil.rmtree("generated")
    assert header.doubt(text) is None and norm_error(loader.load_source(text), device) < 1e-5


def test_tuning_renders_the_whole_folder(folder, kgen):
    class LastWins:
        def stream(self, _, job):
            yield Won(job.candidates[-1], [1.0])

    settings = manifest.load()
    (kernel,) = project.select(settings, [str(FILE)])
    gpu = Gpu("", "sm_90", "", "")
    list(tuner.tune(kernel, settings.tunings, gpu, LastWins(), manifest=settings))
    assert "# tuned" in FILE.read_text() and kgen("render", "--check").exit_code == 0


def test_an_edited_shared_file_is_reported_and_kept(folder, kgen):
    edit(BODY, *FAULT)
    assert f"changed: {BODY}" in kgen("render", "--check").stdout
    assert "norm.py was edited; its text is kept in" in kgen("render").stderr
    (kept,) = BODY.parent.glob("norm.py.*.orig")
    assert FAULT[1] in kept.read_text() and FAULT[1] not in BODY.read_text()


def test_a_file_that_leaves_the_manifest_takes_its_code_along(folder, kgen, device):
    edit(Path("kgen.toml"), 'float32"', 'float32"\nweight_offset = 1')
    assert f"{FILE} now holds the shared code" in kgen("render").stderr
    assert norm_error(loader.load_file(FILE), device) < 1e-5
    assert kgen("render", "--prune").exit_code == 0 and not FILE.exists()


def test_pruning_keeps_what_an_edited_file_runs(folder, kgen, device):
    Path("generated/mine.py").write_text(FILE.read_text() + "mine = 1\n")
    edit(Path("kgen.toml"), "patcher = true", "")
    assert "norm.py is not in the manifest, but is run by mine.py" in kgen("render").stderr
    kgen("render", "--prune")
    assert norm_error(loader.load_file(Path("generated/mine.py")), device) < 1e-5
    Path("generated/mine.py").unlink()
    kgen("render", "--prune")
    assert not any(path.is_dir() for path in Path("generated").iterdir())


def test_render_removes_its_own_files_that_are_no_longer_wanted(folder, kgen):
    texts = project.render(manifest.load().specs, Path("none"), manifest.load().patcher).texts
    modules = (n for n in texts if n.startswith("model/") and n.count("/") == 1 and "__" not in n)
    hidden = next(name for name in modules if name.endswith(".py")).removesuffix(".py")
    old = ["model/old/deep/x.py", "model/OLD.md", "shared/old.py", f"{hidden}/__init__.py"]
    output.write(Path("generated"), {name: header.copied("x = 1\n", name) for name in old})
    Path("generated/model/old/__pycache__").mkdir()
    edit(Path("generated", old[-1]), "x = 1", "x = 2")
    Path("generated/model/MINE.md").write_text("# Generated by hand\n")
    assert "Run `kgen render` to" in kgen("render", "--check").stdout

    assert f"would hide {hidden}.py" in kgen("render").stderr
    assert not any(Path("generated", name).exists() for name in [*old, "model/old"])
    (kept,) = Path("generated", hidden).iterdir()
    assert "x = 2" in kept.read_text() and Path("generated/model/MINE.md").exists()


def test_markdown_is_marked_in_a_comment_and_its_edits_are_kept(tmp_path):
    text = header.copied("# Title\n", "model/README.md")
    assert text.startswith("<!--\n") and text.endswith("-->\n\n# Title\n")
    (tmp_path / "README.md").write_text(text + "Mine.\n")
    output.write(tmp_path, {"README.md": text})
    (kept,) = tmp_path.glob("*.orig")
    assert kept.read_text().endswith("Mine.\n") and header.doubt(text) is None
