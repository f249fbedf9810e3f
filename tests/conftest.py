import gc
import logging
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from etude.engine.attention import tiles
from etude.engine.device import sizes

import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # tiny models gain nothing from more, and workers share the cores
# pytest listens to loggers that do not propagate, and torch then describes all that it compiles.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").setLevel(logging.WARNING)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--matrix", action="store_true", help="run every test, with every case")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave most of a million lasting objects, which no garbage collection need visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--matrix"):
        return
    marks = ["matrix"] if config.getoption("--slow") else ["matrix", "slow"]
    left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ETUDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _environment_restored():
    """vLLM in the process sets variables, such as RANK, that later tests must not inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data, which is outside the project")
    return folder


@pytest.fixture
def small_pieces(monkeypatch):
    """Several head chunks and query blocks, even at this size."""
    monkeypatch.setitem(sizes.CHUNK_LOGITS, "cpu", 10 * tiny.VOCABULARY)
    monkeypatch.setitem(sizes.PIECE_LOGITS, "cpu", 4 * tiny.VOCABULARY)
    monkeypatch.setattr(tiles, "_BLOCK", 6)


@pytest.fixture
def small_pages(monkeypatch):
    """So that even these prompts have shared pages, and their samples take several."""
    monkeypatch.setitem(sizes.PAGE_TOKENS, "cpu", 4)
