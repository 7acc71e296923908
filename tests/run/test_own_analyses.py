"""What a user's analysis can rely on, however it is written."""

import sys
from dataclasses import dataclass
from functools import partial

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.errors import StorageError
from tests.support import constructed

FACTOR = 2


@dataclass(frozen=True)
class Products(isv.Result):
    name = "products"
    table: pd.DataFrame

    def to_frame(self):
        return self.table


def times(factor, model, unit):
    return factor * unit


class Opaque:
    def __init__(self, factor):
        self.factor = factor


class Multiply(Fit):
    """It has a check of its own, as every analysis with vectors does."""

    name = "products"
    k: int = isv.option(1, "A factor.")

    def compute(self, job):
        works = {
            "option": lambda model, unit: self.k * unit,
            "global": lambda model, unit: sum(FACTOR for _ in range(unit)),
            **{f"partial {k}": partial(times, k) for k in (3, 4)},
            **{f"default {k}": lambda model, unit, k=k: k * unit for k in (5, 6)},
            **{f"object {k}": partial(lambda held, model, unit: held.factor * unit, Opaque(k)) for k in (7, 8)},
        }
        return Products(pd.DataFrame({name: job.map(work, [10]) for name, work in works.items()}))


def test_a_function_never_gets_anothers_values(known, tmp_path, monkeypatch):
    run = isv.Run(known, constructed.concept(), tmp_path)
    assert run.products().table.to_numpy().tolist() == [[10, 20, 30, 40, 50, 60, 70, 80]]
    with pytest.raises(StorageError, match="k is 1 there and 9 here"):
        run.products(k=9)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 11)
    before = len(list(tmp_path.glob("units/*")))
    assert run.products(k=9, replace=True).table.to_numpy().tolist() == [[90, 110, 30, 40, 50, 60, 70, 80]]
    assert len(list(tmp_path.glob("units/*"))) - before == 4  # the option's, the global's, and both objects'


def test_a_table_keeps_its_labels(tmp_path):
    means = pd.DataFrame([[0.5] * 12, [1.5] * 12]).assign(group=["a", "b"]).groupby("group").mean()
    loaded = Products.load(Products(means).save(tmp_path / "products")).table
    assert loaded.to_dict("list") == {"group": ["a", "b"], **{str(i): [0.5, 1.5] for i in range(12)}}
