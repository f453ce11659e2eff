"""The docs name the models that the code describes."""

import runpy

import pytest
from support import ROOT

SCRIPT = "tests/models/model_table.py"


def test_the_table_of_models_is_that_of_the_code():
    pytest.importorskip("transformers")
    script = runpy.run_path(str(ROOT / SCRIPT))
    page = script["PAGE"].read_text()
    assert page == script["renewed"](page), f"the table is stale; run `python {SCRIPT}`"
