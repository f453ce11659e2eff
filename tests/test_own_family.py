"""A family in the user's repository, built as the tutorial says."""

import ast
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, assert_passes_ruff, assert_refused, edit

import kgen as library
from kgen.codegen import templating
from kgen.codegen.render import render_all
from kgen.verify.job import Options
from kgen.workspace import project

FOLDER = Path("kgen_families/softmax")
TEMPLATE = FOLDER / "softmax.py.jinja"


def tutorial_edits():
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/own-families.md").read_text(), re.S):
        lines = diff.splitlines(keepends=True)
        yield ["".join(line[1:] for line in lines if line[0] == sign) for sign in "-+"]


@pytest.mark.kernels
def test_the_tutorial(kgen, assert_verifies, verifier, device, tmp_path):
    reference_edit, kernel_edit = tutorial_edits()
    assert kgen("new", "softmax").exit_code == 0
    edit(FOLDER / "harness.py", *reference_edit)
    assert kgen("render").exit_code == 0
    (kernel,) = project.select_on_disk(None, [])
    assert "worst" in verifier.verify(kernel, Options(only="normal")).failures[0].detail

    edit(TEMPLATE, *kernel_edit)
    assert kgen("render", "--check").exit_code == 1
    kgen("render")
    assert_verifies(kernel)
    x = torch.randn(3, 100, device=device)
    torch.testing.assert_close(library.jit("softmax", width=100, dtype="fp32").run(x), x.softmax(1))
    assert_passes_ruff(tmp_path)
    assert sum(len(path.read_text().splitlines()) for path in FOLDER.glob("*.*")) < 100


@pytest.mark.kernels
def test_the_starter_passes_as_it_comes_and_needs_no_manifest_to_verify(kgen, verifier):
    kgen("new", "shift")
    assert "width" in kgen("list", "shift").stdout
    path = kgen("render", "shift", "--width", 24, "--out", "deep/er").stdout.strip()
    Path("kgen.toml").unlink()
    (kernel,) = project.select_on_disk(None, [str(Path(path).resolve())])
    assert verifier.verify(kernel, Options(only="normal")).passed


@pytest.mark.gpu
def test_it_is_tuned_and_benched_like_any_other(kgen):
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    Path("kgen.toml").write_text(f'targets = "{architecture}"\n')
    kgen("new", "softmax")
    assert kgen("tune").exit_code == 0
    assert "# tuned" in Path("generated/softmax_w1000_bf16.py").read_text()
    assert "geometric mean" in kgen("bench", "--without", "torch.compile").stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "word"),
    [
        (TEMPLATE, "{{ width | next", "{{ widht | next", "widht"),
        (TEMPLATE, "{{ dtype }}", "{{ dtype }", "unexpected"),
        (TEMPLATE, "width | next_power_of_two", "width // 0", "ZeroDivisionError"),
        (TEMPLATE, "y = x * x", "y = x - * x", "bad Python"),
        (FOLDER / "__init__.py", "DType.BFLOAT16", "DType.BF16", "BF16"),
        (FOLDER / "__init__.py", "class Tile:", "class Tile", "SyntaxError"),
        (FOLDER / "__init__.py", "Tile(num_warps=4)", "Tile(warps=4)", "warps"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(file, old, new, word, kgen):
    kgen("new", "softmax")
    line = file.read_text().partition(old)[0].count("\n") + 1
    edit(file, old, new)
    assert_refused(kgen("render"), f"{file}:{line}:", word)
    assert not Path("generated").exists()


def test_new_adds_to_a_pyproject_and_overwrites_nothing(kgen):
    before = b'[tool.kgen]\r\nout = "k"\r\n\r\n[tool.other]\r\nx = 1'
    Path("pyproject.toml").write_bytes(before)
    kgen("new", "softmax")
    assert Path("pyproject.toml").read_bytes().startswith(before)
    assert "wrote k/softmax_w1000_bf16.py" in kgen("render").stdout

    TEMPLATE.write_text("mine")
    for name in ("softmax", "rmsnorm", "../up", "class"):
        assert_refused(kgen("new", name), name)
    assert TEMPLATE.read_text() == "mine"


EXAMPLES = ROOT / "docs/examples"


@pytest.fixture
def examples(kgen):
    """The kernels of the examples' families, copied as a user would."""
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    edit(Path("kgen.toml"), "../../build/examples", "generated")
    assert kgen("render").exit_code == 0
    return {kernel.spec.family.name: kernel for kernel in project.select_on_disk(None, [])}


def section(title):
    return (ROOT / "docs/own-families.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.mark.kernels
def test_the_examples_verify(examples, assert_verifies):
    report = assert_verifies(examples["prefix_softmax"])
    assert {"gradients", "largest"} <= {check.name.partition(":")[0] for check in report.checks}
    assert_verifies(examples["shift"], only="normal")  # test_stored.py has the rest of its checks
    assert_passes_ruff(Path("generated"))


def test_the_docs_show_the_example_as_it_is():
    source = "".join(map(Path.read_text, EXAMPLES.glob("kgen_families/prefix_softmax/*.py*")))
    shown = re.findall(r"```python\n(.*?)(?: \.\.\.)?\n```", section("More than one call"), re.S)
    assert len(shown) == 4
    for code in shown:
        assert "".join(code.split()) in "".join(source.split())


def test_the_docs_list_the_names_that_kgen_takes(examples):
    listed = set(re.findall(r"`(\w+)`", section("Reserved names")))
    kernel = examples["prefix_softmax"]
    with mock.patch.object(templating, "fill", wraps=templating.fill) as fill:
        render_all([kernel.spec], {})
    assert fill.call_args.args[1].keys() - listed == {"width", "dtype"}

    derived = r"run|largest|warmup|_(run|largest|is_usual)\w*"
    body = ast.parse(kernel.path.read_text()).body
    functions = [node for node in body if re.fullmatch(derived, getattr(node, "name", ""))]
    local = {name for function in functions for name in local_names(function)}
    assert local - listed == {"x", "length", "grad_x", "grad_out"}


def local_names(function):
    code = compile(ast.Module([function], []), "", "exec")
    return next(each for each in code.co_consts if hasattr(each, "co_varnames")).co_varnames
