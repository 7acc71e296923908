from functools import cache

import pytest

import isv_lens as isv
from isv_lens.scoring.effect import Effect
from tests.cli.conftest import run  # noqa: F401


@pytest.fixture(autouse=True)
def short_generations(monkeypatch):
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 3)
    monkeypatch.setattr("isv_lens.scoring.fluency.N_TOKENS", 4)


@pytest.fixture
def unmeasured(monkeypatch):
    """Leave out the card's effect, which is most of an export's time."""
    monkeypatch.setattr("isv_lens.exporting.procedure.measure_effect", lambda *_: Effect(fingerprint="", drift=0))


@pytest.fixture(scope="session")
def wide(cases):
    """`wide("llama", "resid")` is that architecture's vectors at another kind of site."""
    return cache(lambda name, site: isv.fit_vectors(cases(name).model, cases(name).concept, site=site))
