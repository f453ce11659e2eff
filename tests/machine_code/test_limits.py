"""No Triton, and no change to a template, may make a kernel spill or move its data more."""

import json

import pytest
from machine_code.census import LIMITS, SPECS, compiling

KNOWN = json.loads(LIMITS.read_text())


@pytest.fixture(scope="module")
def census():
    with compiling() as count:
        yield count


@pytest.mark.kernels
@pytest.mark.parametrize("name", SPECS)
def test_the_code_stays_within_its_limits(name, census):
    """Tritons differ by a few instructions. A layout that went wrong costs dozens."""
    found = census(name)
    assert found.keys() == {launch for launch in KNOWN if launch.startswith(f"{name},")}
    beyond = [
        f"{launch} has {count} {what}, where the limit is {KNOWN[launch][what]}"
        for launch, counts in found.items()
        for what, count in counts.items()
        if count > 1.1 * KNOWN[launch][what] + 2
    ]
    assert beyond == []
