"""The command line loses nobody's work, and says what it finds in one line."""

import json
import os
import shlex
from pathlib import Path

import pytest
from support import ROOT, assert_refused, edit

import kgen as library
from kgen.kit import targets

MANIFEST = '[[kernel]]\nfamily = "rmsnorm"\nhidden_size = 64\nname = "k"\n'
FILE = Path("generated/k.py")
HUGE = "9" * 5000


@pytest.fixture
def project(kgen):
    Path("kgen.toml").write_text(MANIFEST)
    assert kgen("render").exit_code == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + "mine = 1\n",
        lambda text: "# Copyright\n" + text,
        lambda text: text.replace("1e-5)", "1e-4)"),
        lambda text: text.replace("# checksum", "# was"),
    ],
)
def test_an_edited_copy_is_never_pruned(change, kgen, project):
    copy = Path("generated/mine.py")
    copy.write_text(edited := change(FILE.read_text()))
    assert "mine.py is not in the manifest, but" in kgen("render", "--prune").stderr
    assert copy.read_text() == edited
    assert kgen("render", "--check").exit_code == 0


def test_neither_a_link_nor_its_target_is_pruned(kgen, project):
    FILE.rename("generated/real.py")
    FILE.symlink_to("real.py")
    Path("generated/another.py").symlink_to("real.py")
    assert "removed" not in kgen("render", "--prune").stdout
    assert Path("generated/another.py").read_text() == FILE.read_text()


def test_each_edit_of_a_listed_file_is_kept_beside_it(kgen, project):
    rendered, edits = FILE.read_bytes(), [b"first = 1\r\n", b"second = 2\n"]
    for added in edits:
        FILE.write_bytes(rendered + added)
        assert "k.py was edited; its text is kept in k.py." in kgen("render").stderr
        assert FILE.read_bytes() == rendered
    kept = {path.read_bytes() for path in Path("generated").glob("*.orig")}
    assert kept == {rendered + added for added in edits}


def test_an_untouched_file_is_replaced_without_a_copy(kgen, project):
    FILE.write_bytes(FILE.read_bytes().replace(b"\n", b"\r\n"))
    edit(Path("kgen.toml"), "64", "128")
    assert "1 written" in kgen("render").stdout
    assert list(Path("generated").iterdir()) == [FILE]


def test_check_advises_pruning_only_for_orphans(kgen, project):
    FILE.rename("generated/old.py")
    assert "Run `kgen render --prune`" in kgen("render", "--check").stdout
    Path("generated/old.py").unlink()
    assert "Run `kgen render` to" in kgen("render", "--check").stdout


@pytest.mark.parametrize("own", ['["h100"]', "[]", '["b200", "mi350"]'])
def test_the_command_in_a_header_ignores_the_manifests_targets(own, kgen):
    Path("kgen.toml").write_text(f'targets = ["a100"]\n{MANIFEST}targets = {own}\n')
    kgen("render")
    text = FILE.read_text()
    FILE.unlink()
    lines = text[: text.index("#\n")].splitlines()[1:]
    kgen(*shlex.split(" ".join(line.strip("#\\") for line in lines))[1:])
    assert FILE.read_text() == text


def test_render_says_when_tiles_are_untuned(kgen):
    assert (
        "rmsnorm_h64_bf16 has untuned tiles" in kgen("render", "rmsnorm", "--hidden-size=64").stderr
    )
    assert kgen("render", "rmsnorm", "--hidden-size=4096").stderr == ""


def test_verify_says_when_a_file_is_stale(kgen, project, running_workers):
    def warnings(name):
        return kgen("verify", name, "--no-gpu", "--case", "zeros").stderr

    assert warnings("k") == ""
    Path("kgen.toml").write_text(MANIFEST + "tile = { num_warps = 2 }\n")
    assert "generated/k.py is stale" in warnings("k")
    assert "generated/k.py is stale" in warnings(FILE)


@pytest.mark.parametrize("name", ["generated", "generated/k.py", "kgen.toml", "kgen.tunings.json"])
@pytest.mark.parametrize("command", ["render", "render --check", "verify"])
def test_a_loop_of_links_gets_one_line(name, command, kgen):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(Path(name).name)
    if name != "kgen.toml":
        Path("kgen.toml").write_text(MANIFEST)
    assert_refused(kgen(*command.split()))


@pytest.mark.parametrize("command", ["render", "render --check", "verify"])
def test_an_unreadable_folder_gets_one_line(command, kgen, project, monkeypatch):
    """Permissions do not bind root, so the system's refusal is imitated."""
    stat = os.stat

    def refusing(path, **options):
        if "generated/" in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refusing)
    assert_refused(kgen(*command.split()), "Permission denied")


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("kgen.toml", MANIFEST.replace("64", HUGE), "render"),
        ("kgen.toml", MANIFEST.replace("64", f"0x{HUGE}"), "render"),
        ("kgen.toml", MANIFEST.replace("64", f'"{HUGE}"'), "render"),
        ("pyproject.toml", f"[tool.kgen]\nformat = {HUGE}\n", "render"),
        ("kgen.tunings.json", f'{{"format": {HUGE}}}', "render rmsnorm --hidden-size 8"),
        ("config.json", f'{{"hidden_size": {HUGE}}}', "init --model ."),
        ("other", "", f"render rmsnorm --hidden-size {HUGE}"),
        ("other", "", f"init --model . --tp {HUGE}"),
    ],
    ids=range(8),
)
def test_a_huge_integer_gets_one_line(name, text, command, kgen):
    Path(name).write_text(text)
    assert_refused(kgen(*command.split()))


@pytest.mark.parametrize("line", ["#\n", "\n", "x = 1\n", "# /// kgen\n"])
def test_a_huge_file_in_the_output_folder_is_left_alone(line, kgen, project):
    Path("generated/big.py").write_text(line * (30_000_000 // len(line)))
    assert kgen("render", "--prune").exit_code == 0
    assert_refused(kgen("verify", "generated/big.py"), "no kgen header")


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("NVIDIA H20", "sm_90"),
        ("NVIDIA RTX A6000", "sm_86"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"),
        ("NVIDIA GeForce RTX 5080", "sm_120"),
        ("B300", "sm_103"),
        ("sm_121", "sm_121"),
        ("MI350", "gfx950"),
        ("AMD Instinct MI355X", "gfx950"),
    ],
)
def test_a_gpu_is_known_by_its_name(name, architecture):
    assert targets.find(name).architecture == architecture


def test_the_changelog_begins_with_this_version(kgen):
    assert kgen("--version").stdout.split()[-1] == library.__version__ != "0.1.0"
    assert (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].startswith(library.__version__)


def test_verify_prints_a_line_a_file_unless_asked(kgen, project, running_workers):
    file, *advice, total = kgen("verify", "--no-gpu").stdout.splitlines()
    assert file.startswith("PASS") and total == "1 passed, 0 failed"
    assert advice[0] == "Not run:" and "--thorough" in "".join(advice)
    verbose = kgen("verify", "--no-gpu", "--verbose").stdout
    assert "h100 tiles on sm_90" in verbose and "never ran" in verbose
    assert json.loads(kgen("verify", "--no-gpu", "--json").stdout)["files"][0]["unexecuted_lines"]
