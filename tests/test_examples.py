"""The `>>>` examples in the docstrings run, and give what they show."""

import doctest
from importlib import import_module

import pytest
import runs

FILES = [runs.ROOT / "CodeBlocks.py", *sorted((runs.ROOT / "pcngd").rglob("*.py"))]
MODULES = [
    ".".join(path.relative_to(runs.ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in FILES
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(name), optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert results.attempted and not results.failed
