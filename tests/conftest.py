import gc
import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import runs
import torch
from hypothesis import settings

import CodeBlocks
from pcngd.runner import definitions

# On small tensors a second thread gains nothing, and on a busy machine it costs much.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the user's W&B login, or another test's random state."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path.parent / "wandb-home"))
    torch.manual_seed(0)
    tables = [CodeBlocks.NETS, CodeBlocks.RULES, CodeBlocks.DATASETS, CodeBlocks.MEASURES]
    tables += [CodeBlocks.LOSSES, CodeBlocks.OPTIMIZERS, CodeBlocks.SCHEDULES, CodeBlocks.SCORES]
    with ExitStack() as restoring:  # nor another test's definitions
        for table in (*tables, definitions._done):
            restoring.enter_context(patch.dict(table))
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def mine(tmp_path):
    """A --define file with the definitions of docs/extending.md."""
    (tmp_path / "mine.py").write_text(runs.DEFINITIONS, encoding="utf-8")
    return tmp_path / "mine.py"


def pytest_addoption(parser):
    parser.addoption("--all-models", action="store_true", help="check the engine on all listed architectures")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-models"):
        items[:] = [item for item in items if not item.get_closest_marker("all_models")]


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the imported libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
