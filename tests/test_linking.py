"""A rendered file gets the library code and the imports that its code names, and no others."""

from types import SimpleNamespace

import pytest

from kgen.codegen import linking

LAYOUT = '"""A file."""\n\n# <imports >\n\n\n# <device library>\n{}\n\n\n# <host library>\n'
LIBRARY = """\
_LOW, _HIGH = 0, math.inf


# Unlike a @triton.jit function, this runs on the host.
def _clamp(x):
    return min(max(x, _LOW), _HIGH)


@triton.jit
def _twice(x):
    return x + x
"""


@pytest.fixture
def link(tmp_path):
    (tmp_path / "mine.py").write_text(LIBRARY)
    family = SimpleNamespace(folder=tmp_path, libraries=["mine.py"])
    return lambda code: linking.link(LAYOUT.format(code), family)


def test_device_code_goes_above_the_files_own_and_host_code_below_it(link):
    text = link("y = _twice(_clamp(1))")
    parts = ["import math", "def _twice", "y = _twice", "_LOW, _HIGH =", "# Unlike", "def _clamp"]
    assert [text.count(part) for part in parts] == [1] * len(parts)
    assert sorted(parts, key=text.index) == parts


@pytest.mark.parametrize(
    "code",
    [
        'y = "#" * _clamp(1)',
        'y = f"""{_clamp(1)}"""',
        "_clamp(1)",
        'y = """\n\n\n""" * _clamp(1)',
        "def run():\n    y = 1\n\n\n    return _clamp(y)",
    ],
)
def test_a_use_is_found_wherever_it_stands(code, link):
    assert "def _clamp" in link(code)


@pytest.mark.parametrize(
    "code",
    [
        "y = 1  # not _clamp(math.e)",
        "y = 'not _clamp(math.e)'",
        "y = torch._clamp(math=1)",
        "y, _clamp = 1, abs\ny = _clamp(y)",
        "def run(math):\n    return math",
    ],
)
def test_what_only_looks_like_a_use_brings_nothing(code, link):
    text = link(code)
    assert "def _clamp" not in text and "import math" not in text
