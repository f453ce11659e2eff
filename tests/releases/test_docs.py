"""What the docs of release 0.2.0 show is the public interface, and keeps working."""

import ast
import inspect
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
import torch
from support import assert_keeps_its_contract

import kgen as library
from kgen import families
from kgen.cli import main
from kgen.specs import manifest
from kgen.workspace import project

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


class Docs:
    def __init__(self, checkout):
        self.checkout = checkout
        pages = {checkout / "README.md", *checkout.glob("docs/*.md")}
        pages.remove(checkout / "docs/development.md")  # it is not for users
        self.text = "\n".join(page.read_text() for page in sorted(pages))

    def blocks(self, *languages):
        return [code for language, code in BLOCK.findall(self.text) if language in languages]

    def block_with(self, words):
        return next(code for _, code in BLOCK.findall(self.text) if words in code)

    def spans(self):
        """The code within sentences and tables."""
        prose = BLOCK.sub("", self.text)
        return [" ".join(span.split()) for span in re.findall("`([^`]+)`", prose)]

    def commands(self):
        """The words after `kgen` of each command in a block."""
        lines = "".join(self.blocks("sh", "console")).replace("&&", "\n").splitlines()
        commands = (shlex.split(line.removeprefix("$"), comments=True) for line in lines)
        return [words[1:] for words in commands if words[:1] == ["kgen"]]


@pytest.fixture(scope="module")
def docs(checkout_of):
    return Docs(checkout_of("0.2.0"))


def command_of(words):
    command = main.commands[words[0]]
    if words[0] == "render" and words[1:] and words[1] in families.built_in():
        return command.get_command(click.Context(command), words[1])
    return command


def options_of(command):
    parameters = command.get_params(click.Context(command))
    return {name for each in parameters for name in (*each.opts, *each.secondary_opts)}


def test_every_name_resolves(docs):
    names = set(re.findall(r"\bkgen(?:\.\w+)+", docs.text))
    names |= {".".join(found) for found in re.findall(r"from (kgen\S*) import (\w+)", docs.text)}
    names = {name for name in names if not name.startswith(("kgen.toml", "kgen.tunings.json"))}
    assert {"kgen.jit", "kgen.patcher.quantized.layout.pack"} < names
    for name in names:
        pkgutil.resolve_name(name)


def test_every_call_fits_its_function(docs):
    spans = [span for span in docs.spans() if re.fullmatch(r"kgen\.\w+\(.*\)", span)]
    nodes = [node for code in docs.blocks("python") + spans for node in ast.walk(ast.parse(code))]
    calls = [n for n in nodes if isinstance(n, ast.Call) and re.match(r"kgen\.", ast.unparse(n))]
    assert len(calls) > 5
    for call in calls:
        function = pkgutil.resolve_name(ast.unparse(call.func))
        inspect.signature(function).bind(*call.args, **{k.arg: k for k in call.keywords})


def test_every_command_has_its_options(docs):
    inline = [span.split()[1:] for span in docs.spans() if re.match("kgen [a-z]", span)]
    commands = [words for words in docs.commands() + inline if "FAMILY" not in words]
    assert {words[0] for words in commands} >= {"init", "render", "verify", "tune", "bench"}
    for words in commands:
        assert set(OPTION.findall(" ".join(words))) <= options_of(command_of(words)), words


def test_every_option_that_stands_alone_belongs_to_a_command(docs):
    shown = {name for span in docs.spans() if span[:2] == "--" for name in OPTION.findall(span)}
    commands = [main, *main.commands.values()]
    commands += [command_of(["render", family]) for family in families.built_in()]
    assert shown and shown <= set().union(*map(options_of, commands))


def test_every_kernel_renders(docs, kgen):
    renders = [words for words in docs.commands() if words[0] == "render"]
    commands = [words for words in renders if words[1:] and not words[1].startswith("--")]
    assert len(commands) > 5
    for words in commands:
        assert Path(kgen(*words).stdout.strip()).is_file(), words
    shown = ["generated/gemm_n4096_k14336_fp16.py", "trimul_d128_h128_bf16_output.py"]
    assert all(Path(path).is_file() for path in shown)


def test_every_manifest_renders(docs, kgen):
    assert docs.blocks("toml")
    for text in docs.blocks("toml"):
        Path(manifest.FILE_NAME).write_text(text)
        assert kgen("render").exit_code == 0, text


def test_the_circuit_prints_what_it_should(docs, kgen, run, capsys):
    kgen(*next(words for words in docs.commands() if "ram" in words))
    run(docs.block_with("import ram"))
    assert capsys.readouterr().out == docs.block_with("write 42 to 2")


def test_the_jit(docs, run, device):
    x, weight = torch.randn(2, 4096, dtype=torch.bfloat16, device=device)
    y = run(docs.block_with("kgen.jit("), kgen=library, torch=torch, x=x, weight=weight)["y"]
    torch.testing.assert_close(y, torch.rms_norm(x, [4096], weight))


@pytest.mark.parametrize(
    "line", ["print(patch)  # what was swapped", "print(patch(model))"], ids=["jit", "vendored"]
)
def test_a_patched_model_generates(line, docs, kgen, run, model, capsys):
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    inputs = {"inputs": torch.tensor([[5, 9, 2]], device=model.device)}
    expected = model.generate(**inputs, max_new_tokens=2)
    program = docs.block_with(line).replace("max_new_tokens=256", "max_new_tokens=2")
    run(program, kgen=library, model=model, inputs=inputs)
    assert "decode_attention" in capsys.readouterr().out
    assert torch.equal(model.generate(**inputs, max_new_tokens=2), expected)


@pytest.mark.parametrize("folder", ["templates/starter", "tests/signature/kgen_families/gather"])
def test_a_family_written_for_it_keeps_its_contract(folder, docs, kgen, device):
    """The one that `kgen new` wrote, and the one that the docs point to."""
    name = Path(folder).name
    shutil.copytree(docs.checkout / folder, f"kgen_families/{name}")
    path = kgen("render", name, "--width", 16).stdout.strip()
    (kernel,) = project.select_on_disk(None, [path])
    assert_keeps_its_contract(kernel, device)
