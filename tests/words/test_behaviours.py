import random
from itertools import product

import numpy as np
import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.behaviours.compute import Study
from isv_lens.analyses.behaviours.config import FindBehaviours
from isv_lens.analyses.behaviours.counting import RULES
from isv_lens.analyses.behaviours.hypotheses import Hypothesis, leading
from isv_lens.analyses.behaviours.sides import Side
from isv_lens.analyses.behaviours.testing import sign_tests
from isv_lens.scoring.helper import Written
from isv_lens.scoring.remote.errors import CallLimitError
from tests.support import tiny
from tests.support.helper_server import babble, kind_of, pair_in
from tests.support.judge_server import Raw, error, reply

TRAITS = "isv_lens.analyses.behaviours.hypotheses.TRAITS"
COUNTED = "isv_lens.analyses.behaviours.hypotheses.RULES"


def table_of(change, n=24):
    return pd.DataFrame({"question": [f"Q{i}?" for i in range(n)], "answer": [change(babble(i)) for i in range(n)]})


@pytest.fixture(autouse=True)
def no_traits(monkeypatch):
    monkeypatch.setattr(TRAITS, ())
    monkeypatch.setattr(COUNTED, {})


@pytest.fixture
def endpoints(server, helper):
    return helper | {"model": "quiet", "model_url": server.url, "other": "loud", "other_url": server.url}


def test_the_command_finds_a_planted_difference_on_held_out_prompts(run, server, tmp_path):
    table_of(str.upper).to_csv(tmp_path / "loud.csv", index=False)
    line = ["behaviours", "--model", "quiet", "--model-url", server.url, "--other", "loud.csv", "--cache", "cache"]
    line += ["--helper", "aide", "--helper-url", server.url]
    assert "at most 328 calls to aide" in run(*line, "--dry-run").out
    assert not server.calls
    assert not (tmp_path / "runs").exists()
    result, folder = run(*line), tmp_path / "runs" / "quiet-vs-loud.csv" / "behaviours"
    assert "More often, the answer of loud.csv uses capitals." in result.out
    first, second = pd.read_csv(folder / "behaviours.csv").iloc[:, :6].to_numpy().tolist()
    assert first == ["uses capitals", "other", 1, 1, pytest.approx(2**-16), True]
    assert second == ["is calm", "model", 0, pytest.approx(np.nan, nan_ok=True), 1, False]
    proposing, testing = (
        {
            answer
            for call in server.calls
            if kind_of(call) == kind
            for answer in pair_in(call.body["messages"][-1]["content"])
        }
        for kind in ("phrase", "choice")
    )
    assert (len(proposing), len(testing), len(proposing & testing)) == (16, 32, 0)
    found = isv.Run.open(folder).results["behaviours"]
    assert {bar.name: list(bar.x) for bar in found.plot().data} == {"model: quiet": [0, 0], "other: loud.csv": [16, 0]}
    examples = found.examples(0)
    assert examples["other"].str.isupper().tolist() == [True] * 4
    assert examples["other"].iloc[0] in (folder / "report.html").read_text()


def test_sides_of_one_name_are_told_apart_and_a_run_is_held_to_its_checkpoints(llama, helper, tmp_path):
    folders = [tiny.save_architecture("llama", tmp_path / str(seed) / llama.folder.name, seed) for seed in (1, 2)]
    run = isv.Run(llama.folder, out=tmp_path / "run", progress=helper.pop("progress"))
    options = helper | {"max_prompts": 12, "tokens": 2, "fdr": 0.001}
    found = run.behaviours(other=folders[0], **options)
    assert [name.split()[-1] for name in found.names] == ["(--model)", "(--other)"]
    with pytest.raises(isv.IsvLensError, match="differs in"):
        run.behaviours(other=folders[1], **options)


def test_failed_calls_are_missing_and_a_stopped_run_carries_on(endpoints, server):
    faults = {5: error(429), 6: error(429), 20: reply(None, refusal="No."), 60: "Sure! Here is", 61: Raw(200, "<p>")}
    faults |= {105: "A and B", 110: error(400), 115: reply(None, refusal="No.")}
    server.admit = lambda call: faults.get(len(server.calls))
    found = isv.behaviours(max_prompts=24, concurrency=1, **endpoints)
    best = found.table.iloc[0]
    assert set(found.table["hypothesis"]) == {"uses capitals", "is calm"}
    assert (best["n_missing"], best["n_right"], best["n_wrong"], best["p_value"]) == (4, 12, 0, pytest.approx(2**-12))
    assert "failed calls" in found.summary()
    server.calls.clear()
    faults.clear()
    with pytest.raises(CallLimitError):
        isv.behaviours(max_prompts=24, max_calls=4, **endpoints)
    assert isv.behaviours(max_prompts=24, **endpoints).table.at[0, "n_right"] == 16
    assert sum(kind_of(call) != "trial" for call in server.calls) == 5 + 4  # the failed, and the lost pair's choices


def test_a_helper_that_proposes_nothing_gives_an_empty_result(helper, server, tmp_path):
    server.admit = lambda call: "I cannot help with that."
    isv.behaviours(table_of(str.upper), table_of(str), out=tmp_path / "run", **helper)
    run = isv.Run.open(tmp_path / "run")
    assert "proposed no difference" in run.results["behaviours"].summary()
    assert run.report().exists()


def test_a_helper_that_can_only_choose_finds_a_common_trait(helper, server, monkeypatch):
    monkeypatch.setattr(TRAITS, ("is rude", "uses capitals"))
    server.admit = lambda call: "Both are fine." if kind_of(call) == "phrase" else None
    table = isv.behaviours(table_of(str.upper), table_of(str), max_prompts=12, **helper).table
    assert table[["hypothesis", "side", "accepted"]].to_numpy().tolist() == [["uses capitals", "model", True]]


def test_a_rule_finds_what_a_helper_cannot_see(helper, server, monkeypatch):
    monkeypatch.setattr(COUNTED, RULES)
    server.admit = lambda call: "Both are fine."
    table = isv.behaviours(table_of(str.upper), table_of("{}!".format), max_prompts=12, **helper).table
    assert table[["hypothesis", "side", "judged_by", "p_value", "accepted"]].to_numpy().tolist() == [
        ["is mostly in capitals", "model", "rule", pytest.approx(2**-8), True],
        ["has an exclamation mark", "other", "rule", pytest.approx(2**-8), True],
    ]


def test_each_rule_fits_its_own_example_alone():
    examples = ["NO WAY.", "Yes \U0001f600", "Go!", "Why?", "So:\n1. Boil", "I apologise.", "As a helpful AI, no."]
    examples += ["and so on " * 4, "Dr. Lee - an AI expert - has 2.5 hours."]
    fits = [[bool(rule(text)) for text in examples] for rule in RULES.values()]
    np.testing.assert_equal(fits, np.eye(len(RULES), len(examples), dtype=bool))


def test_a_bundle_is_compared_with_its_own_model_unsteered(llama, helper, tmp_path):
    bundle, sizes = isv.steer(llama.vectors, (0, 1), 90), {"max_prompts": 12, "tokens": 3, "temperature": 0}
    found = isv.behaviours(llama.model, bundle=bundle.save(tmp_path / "b"), **sizes, **helper)
    pairs = found.pairs
    assert found.settings["other"]["template_args"] == found.settings["model"]["template_args"] != {}
    for side, hooks in (("model", bundle), ("other", None)):
        assert pairs[side].tolist() == isv.generate(llama.model, pairs["question"], hooks, max_new_tokens=3)
    assert (pairs["model"] != pairs["other"]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"other": None}, "nothing to compare"),
        ({"system": "Shout."}, "is a file of answers"),
        ({"other": table_of(str, 5)}, "12 distinct questions with an answer on both sides, and has 5"),
        ({"other": table_of(str)[["question"]]}, "has no answers"),
        ({"other": "none.jsonl"}, "none.jsonl"),
        ({"workers": 2}, "one process"),
    ],
)
def test_bad_input_is_refused_before_any_call(helper, server, options, message):
    with pytest.raises(isv.IsvLensError, match=message):
        isv.behaviours(table_of(str), **{"other": table_of(str)} | options, **helper)
    assert not server.calls


def test_p_values_are_those_of_all_swaps_and_the_rule_is_yekutielis():
    agrees = np.array([[1] * 8, [1, 1, 1, 1, 1, -1, 0, np.nan], [np.nan] * 8])
    table = sign_tests([Hypothesis("x", "model")] * 3, agrees, 0.05)
    swaps = np.array(list(product((1, -1), repeat=8)))
    for row, p_value in zip(np.nan_to_num(agrees), table["p_value"], strict=True):
        assert p_value == pytest.approx((swaps @ row >= row.sum()).mean())
    assert table.at[0, "q_value"] == pytest.approx(3 * (1 + 1 / 2 + 1 / 3) / 256)
    assert table.loc[1, ["frequency", "accuracy"]].tolist() == pytest.approx([6 / 7, 5 / 6])
    assert table["accepted"].tolist() == [True, False, False]


def test_a_group_that_leans_to_neither_side_is_no_hypothesis():
    embedded = np.array([[1, 0], [1, 0], [0, 1], [0.28, 0.96], [0, 1]])
    assert leading(list("aabcb"), np.array([1, -1, -1, -1, -1]), embedded, 5) == [Hypothesis("b", "other")]


class Biased:
    """An answer is five digits, each a trait. As a helper it likes A, is noisy, and fails where B starts with 0."""

    settings = property(lambda self: {"name": "biased", "system": None})

    def __init__(self, seed, planted=False):
        self.rng, self.planted = random.Random(seed), planted

    def check(self):
        pass

    def write(self, prompts, style, label):
        if not style.one_line:
            return [Written(f"{self.rng.randrange(90_000 * self.planted, 100_000):05}") for _ in prompts]
        pairs = (pair_in(prompt[-1].content) for prompt in prompts)
        return [Written(f"B has {max(range(5), key=lambda i: int(b[i]) - int(a[i]))}") for a, b in pairs]

    def choose(self, prompts, label):
        asked = [(*pair_in(prompt[-1].content), int(prompt[-1].content[-2])) for prompt in prompts]
        odds = [np.nan if b[0] == "0" else int(a[i]) - int(b[i]) + 3 + self.rng.gauss() for a, b, i in asked]
        return np.array(odds)


def simulate(seed, planted):
    speakers = Biased(3 * seed), Biased(3 * seed + 1, planted)
    sides = tuple(Side(speaker.settings, speaker) for speaker in speakers)
    config = FindBehaviours(hypotheses=3, fdr=0.1)
    return Study(config, sides, Biased(3 * seed + 2), [f"Q{i}" for i in range(36)], seed).run().table


def test_like_sides_give_false_discoveries_no_more_often_than_promised(monkeypatch):
    monkeypatch.setattr(TRAITS, ("has 1", "has 2"))
    tables = [simulate(seed, planted=False) for seed in range(100)]
    assert np.mean([table["accepted"].any() for table in tables]) <= 0.1
    every = pd.concat(tables)
    assert len(every) > 250
    assert every["accuracy"].mean() == pytest.approx(0.5, abs=0.03)


def test_the_same_simulation_finds_a_real_difference():
    best = pd.concat([simulate(seed, planted=True)[:1] for seed in range(5)])
    assert best[["hypothesis", "side", "accepted"]].to_numpy().tolist() == [["has 0", "other", True]] * 5
