import numpy as np
import pytest

from tests.cli.conftest import run  # noqa: F401
from tests.support.helper_server import HelperServer


@pytest.fixture
def server():
    with HelperServer() as started:
        yield started


@pytest.fixture
def helper(server, tmp_path):
    return {"helper": "aide", "helper_url": server.url, "cache": tmp_path / "cache", "progress": False}


@pytest.fixture(autouse=True)
def plain_embedding(monkeypatch):
    """Phrases are alike only if they are equal."""
    monkeypatch.setattr("isv_lens.scoring.encoders.embed", lambda texts: 1.0 * (np.c_[list(texts)] == np.unique(texts)))
