import gc
import os
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in a process for each core
_RECORDS = tempfile.TemporaryDirectory()  # of where models lie, which must stay out of the user's cache
os.environ["ISV_LENS_LOCATIONS"] = _RECORDS.name
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public datasets and reference values, which is not part of the project."""
    if not os.environ.get("ISV_LENS_SHARED"):
        pytest.skip("ISV_LENS_SHARED is not set")
    return Path(os.environ["ISV_LENS_SHARED"])


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """`cases("gemma3")` is that architecture's checkpoint and all that tests derive from it, made once."""
    from tests.support.case import Case

    return cache(lambda name: Case(name, tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(params=["llama", "gemma3", "gemma3-multimodal", "qwen2", "qwen3", "olmo3", "gpt2"])
def each(request, cases):
    return cases(request.param)


@pytest.fixture
def case(cases):
    """The architecture with the most quirks."""
    return cases("gemma3")


@pytest.fixture(scope="session")
def llama(cases):
    return cases("llama")


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """The folder of the model with one head that is known to be inverted."""
    from tests.support import constructed

    return constructed.save(tmp_path_factory.mktemp("constructed"))


@pytest.fixture(scope="session")
def smol():
    import isv_lens as isv

    return isv.load_model("smollm2-135m", dtype="float32")


@pytest.fixture
def quick(monkeypatch):
    """All generated text counts as sound, and drift is measured on next to nothing."""
    from tests.support.scripted import script_texts

    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 2)


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks through all of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_collection_modifyitems(items):
    has_bridge = not version("transformer-lens").startswith("3.")
    for item in items:
        if item.get_closest_marker("hooked" if has_bridge else "bridge"):
            item.add_marker(pytest.mark.skip(reason="for the other version of TransformerLens"))
