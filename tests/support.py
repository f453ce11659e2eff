"""Helpers that several test files share."""

import importlib.util
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from kgen.kit.harness import Reach
from kgen.kit.tensors import Tensors
from kgen.runtime import loader
from kgen.verify import cases

ROOT = Path(__file__).parent.parent


def assert_passes_ruff(path):
    """With this repository's settings, and without a formatter having touched it."""
    pytest.importorskip("ruff")
    for command in (["check"], ["format", "--diff"]):
        options = ["--no-cache", "--config", ROOT / "pyproject.toml", path]
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


def assert_keeps_its_contract(kernel, device):
    """The family's cases and properties, without the compiling that `kgen verify` adds."""
    module = loader.load_file(kernel.path)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    reach = Reach.GPU if device == "cuda" else Reach.ANYWHERE
    for case in harness.cases([]):
        if case.reach <= reach:
            cases.check(case, module, cases.expect(case, harness.reference(), device, 0), device, 0)
    for promise in harness.promises():
        if promise.reach <= reach:
            promise.check(module, Tensors(device))


def assert_passes_cases(kernel, device, *names):
    """Likewise, only the cases of these names."""
    module = loader.load_file(kernel.path)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    found = {case.name.partition(", at ")[0]: case for case in harness.cases([])}
    for case in (found[name] for name in names):
        cases.check(case, module, cases.expect(case, harness.reference(), device, 0), device, 0)


def assert_refused(result, *words):
    """One line on stderr that holds these words, and exit status 2."""
    assert result.exit_code == 2, result.output
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    for word in words:
        assert word in line


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def randomized_weights(module, device):
    """Protein models start their last layers at zero, which would make any kernel look right."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        scale = parameter.shape[-1] ** (0.5 - parameter.dim() / 2)
        parameter.data = torch.randn_like(parameter) * scale
    return module.to(device).eval()


def import_peer(name):
    """One module of a published package, without the package's `__init__` and all that it needs.

    `make test` puts these packages on the path. Without them, the test is skipped.
    """
    top, *below = name.split(".")
    found = importlib.util.find_spec(top) if top not in sys.modules else sys.modules[top].__spec__
    if found is None:
        pytest.skip(f"needs `pip install --no-deps {top}`")
    folder = Path(found.submodule_search_locations[0])
    for depth in range(len(below)):
        package = ".".join([top, *below[:depth]])
        location = ModuleSpec(package, None, is_package=True)
        location.submodule_search_locations.append(str(folder.joinpath(*below[:depth])))
        sys.modules.setdefault(package, importlib.util.module_from_spec(location))
    for unused in ("biotite", "biotite.structure", "gemmi", "lmdb", "rdkit", "rdkit.Chem"):
        sys.modules.setdefault(unused, MagicMock())  # their data pipelines import these
    return importlib.import_module(name)
