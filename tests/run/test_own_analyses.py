"""What a user's analysis can rely on, however it is written."""

import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.cache import digest
from isv_lens.core.code_key import code_key
from isv_lens.core.errors import StorageError
from isv_lens.core.result import RESULTS
from tests.support import constructed
from tests.support.scripted import script_texts

FACTOR = 2


@dataclass(frozen=True)
class Products(isv.Result):
    name = "products"
    table: pd.DataFrame

    def to_frame(self):
        return self.table


def times(factor, model, unit):
    return factor * unit


class Holder:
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
            **{f"object {k}": partial(lambda held, model, unit: held.factor * unit, Holder(k)) for k in (7, 8)},
        }
        return Products(pd.DataFrame({name: job.map(work, [10]) for name, work in works.items()}))


def test_a_function_never_gets_anothers_values(known, tmp_path, monkeypatch):
    run = isv.Run(known, constructed.concept(), tmp_path)
    assert run.products().table.to_numpy().tolist() == [[10, 20, 30, 40, 50, 60, 70, 80]]
    before = len(list(tmp_path.glob("units/*")))
    with pytest.raises(StorageError, match="k is 1 there and 9 here"):
        run.products(k=9)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 11)
    assert run.products(k=9, replace=True).table.to_numpy().tolist() == [[90, 110, 30, 40, 50, 60, 70, 80]]
    assert len(list(tmp_path.glob("units/*"))) - before == 2  # the option's and the global's


def test_a_table_keeps_its_labels(tmp_path):
    means = pd.DataFrame([[0.5] * 12, [1.5] * 12]).assign(group=["a", "b"]).groupby("group").mean()
    loaded = Products.load(Products(means).save(tmp_path / "products")).table
    assert loaded.to_dict("list") == {"group": ["a", "b"], **{str(i): [0.5, 1.5] for i in range(12)}}


SCRIPT = """
import functools, torch, helper

class Weights:
    fixed = {0}

    @staticmethod
    def called():
        return {1}

@functools.cache
def decorated():
    return {2} + len({{"a", "b", "c"}} & {{"a"}})

@torch.no_grad()
def work(model, unit):
    import other
    return Weights.fixed + Weights.called() + decorated() + helper.value() + other.VALUE
"""


def test_every_edit_in_a_users_files_changes_the_key_and_nothing_else_does(tmp_path, monkeypatch):
    def key(*numbers, above=""):
        sources = {"helper": f"def value(): return {numbers[3]}", "other": f"VALUE = {numbers[4]}"}
        for name, source in (sources | {"script": above + SCRIPT.format(*numbers)}).items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source, vars(module))
        return digest(code_key(module.work, []))

    edited = [key(*(2 if i == j else 1 for j in range(5))) for i in range(5)]
    assert len({key(1, 1, 1, 1, 1), *edited}) == 6
    assert key(1, 1, 1, 1, 1) == key(1, 1, 1, 1, 1, above="# A comment.\nunrelated = object()")


def test_an_edited_scorer_is_measured_again(known, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)

    class Constant:
        settings, scale, reads_text = {"name": "constant"}, (0, 20), False

        def prepare(self, task):
            return lambda steerings: [isv.Outcome(np.full(len(task.rows), FACTOR)) for _ in steerings]

    run = isv.Run(known, constructed.concept())
    for factor in (1, 2):
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", factor)
        assert set(run.mine(scorer=Constant(), heads="0.0", alphas=[-2, -1, 1, 2]).curves.score) == {factor}
    with pytest.raises(isv.IsvLensError, match="an instance"):
        run.mine(scorer=Constant)


def test_the_report_keeps_its_table_where_its_class_is_not_defined(known, tmp_path, monkeypatch):
    table = isv.Run(known, constructed.concept(), tmp_path).products().table
    monkeypatch.delitem(RESULTS, "products")
    assert isv.Run.open(tmp_path).results["products"].to_frame().to_dict() == table.to_dict()
    assert "partial 3" in isv.write_report(tmp_path).read_text()
