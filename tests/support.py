"""Helpers that several test files share."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def assert_passes_ruff(path):
    """With this repository's settings, and without a formatter having touched it."""
    for command in (["check"], ["format", "--diff"]):
        options = ["--no-cache", "--config", ROOT / "pyproject.toml", path]
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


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
