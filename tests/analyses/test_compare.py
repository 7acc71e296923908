import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.compare import adaptive
from isv_lens.analyses.steering.cells import effects
from isv_lens.core.errors import InputError
from isv_lens.data import examples
from isv_lens.exporting.effect import recorded_effect
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import drift
from tests.support import constructed, tiny
from tests.support.case import MIN_AUC
from tests.support.scripted import alpha_of, script_quiz, script_texts

COLUMNS = ["method", "goal", "score", "ci_low", "ci_high", "degraded", "capability", "drift", "best"]
SMALL = {"ks": [4], "alphas": [1, 4], "steps": 1, "max_questions": 8, "max_test_questions": 8}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr("isv_lens.scoring.fluency.N_TOKENS", 4)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_EXTRA_LOSS", 100)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_REPEATS", 1)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 3)
    script_quiz(monkeypatch, lambda i, steering: True)


@pytest.fixture(scope="module")
def model(known):
    return isv.load_model(known)


def letters(question, answer):
    return sum(map(ord, answer)) % 97 / 97


def test_every_row_is_what_its_saved_bundle_or_prompt_writes(llama, tmp_path):
    run = isv.Run(llama.model, llama.concept, tmp_path, progress=False)
    own = isv.steer(llama.vectors, (1, 1), 9) + isv.ablate(llama.vectors, (2, 0))
    options = SMALL | {"describe": "cheer", "bundles": {"mine": own}, "goal": "suppress", "min_auc": MIN_AUC}
    run.compare(scorer=letters, layers=[1], **options)
    found, table = isv.Run.open(tmp_path).results["compare"], pd.read_csv(tmp_path / "compare.csv")
    assert list(table)[:9] == COLUMNS
    assert set(table.method) == {"baseline", "prompt", "caa", "iti", "iti-rrf", "iti-adaptive", "optimised", "mine"}
    asked = [row.prompt for row in llama.concept.test]
    for row in table.itertuples():
        before = found.prompts["suppress"] * (row.method == "prompt")
        bundle = isv.load_bundle(tmp_path / f"bundles/compare-{row.method}-suppress") if row.k else None
        chats = [[*before, {"role": "user", "content": question}] for question in asked]
        answers = [isv.generate(llama.model, [chat], bundle, max_new_tokens=4)[0] for chat in chats]
        assert row.score == pytest.approx(np.mean(list(map(letters, asked, answers, strict=True)))), row.method
        assert row.effect == pytest.approx(table.score[0] - row.score)
        assert found.samples.query("method == @row.method").answer.tolist() == answers

    chosen = found.grid.query("chosen and method != 'prompt'")
    best = chosen.method[chosen.effect.idxmax()]
    assert table.query("best").method.tolist() == [best]
    assert repr(isv.load_bundle(tmp_path / "bundles/best-suppress")) == repr(found.bundle(best, "suppress"))
    again = isv.evaluate(llama.model, llama.concept, {best: found.bundle(goal="suppress")}, letters, goal="suppress")
    assert list(again) == list(table)
    numbers = ["score", "ci_low", "effect_high", "drift", "capability"]
    np.testing.assert_allclose(again[numbers], table.query("best")[numbers], atol=1e-6)
    assert 'id="about-compare"' in run.report().read_text()


def test_caa_adds_the_plain_mean_difference(llama):
    found = isv.Run(llama.model, llama.concept).compare(scorer="likelihood", methods="caa", layers=[2], **SMALL)
    (item,), read = found.bundle("caa").interventions, found.bundle("caa").provenance.read
    sides = {True: [], False: []}
    for example in examples(llama.concept.train, "open-ended"):
        ids, start = llama.plain.ids(example.prompt, example.answer), len(llama.plain.ids(example.prompt))
        states = llama.plain.wide(ids, "resid")[0][2]
        sides[example.positive].append(states[-1 if read == "last" else start :].mean(0))
    expected = torch.stack(sides[True]).mean(0) - torch.stack(sides[False]).mean(0)
    torch.testing.assert_close(item.tensor, expected.float(), atol=1e-4, rtol=1e-3)
    assert set(found.grid.setting) == {"layer 2, last", "layer 2, mean"}


def test_adaptive_flips_turn_the_inverted_head_and_leave_out_those_that_do_nothing(model):
    found = isv.Run(model, constructed.concept()).compare(scorer="likelihood", methods="iti,iti-adaptive", **SMALL)
    for goal, alpha in (("promote", 4), ("suppress", -4)):
        steered = {item.site: item.coefficient for item in found.bundle("best", goal).interventions}
        assert steered == {constructed.REGULAR: alpha, constructed.INVERTED: -alpha}
    assert found.summary().count("works") == 2


def test_a_head_that_reverses_gets_its_sign_by_strength_and_by_goal():
    curves = SimpleNamespace(alphas=np.array([-2.0, 0, 2]), kappa=np.array([[-3.0], [0], [-1]]))
    head = SimpleNamespace(curves=curves, near_zero=1.0, behaviour_low=-2, behaviour_high=-1)
    assert [adaptive.response_at(head, alpha) for alpha in (-4, -2, 1e-6, 2)] == pytest.approx([-6, -3, 1e-6, -1])
    assert [adaptive.flip(head, alpha, "response") for alpha in (0.5, 2, -2)] == [1, 0, 1]
    assert [adaptive.flip(head, 0.5, rule) for rule in ("behaviour", "both")] == [-1, 0]


def test_test_rows_change_no_choice(llama):
    other = replace(llama.concept, test=isv.load_rows(tiny.rows()[50:58]).rows)
    options = SMALL | {"scorer": letters, "methods": "prompt,iti", "goal": "promote"}
    first, second = (isv.Run(llama.model, concept).compare(**options) for concept in (llama.concept, other))
    pd.testing.assert_frame_equal(first.grid, second.grid)
    assert first.table.best.equals(second.table.best)


@pytest.mark.parametrize(("lost", "words"), [(160, "failed on test"), (20, "over the limits"), (0, "works on test")])
def test_a_best_that_breaks_the_limit_on_test_is_no_win(model, monkeypatch, lost, words):
    script_quiz(monkeypatch, lambda i, steering: not (alpha_of(steering) and i % 2 and i < lost))
    found = isv.Run(model, constructed.concept()).compare(scorer="likelihood", methods="iti,iti-rrf", **SMALL)
    said = " ".join(found.summary().split())
    assert (words in said, "ahead of ITI" in said, "circle-open" in found.plot().to_json()) == (True, not lost, False)
    assert ("diamond-open" in found.plot().to_json()) == bool(lost)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found.bundle()
    assert len(caught) == (lost == 160)


@pytest.mark.parametrize(("low", "n_warnings"), [(0.01, 0), (-0.01, 1), (float("nan"), 1)])
def test_a_bundle_with_no_clear_effect_on_test_warns_when_it_is_loaded(llama, tmp_path, low, n_warnings):
    (part,) = isv.iti(llama.vectors, 2, 1).parts
    isv.Bundle([replace(part, settings={"effect": {"limits": "kept", "lead": (0.1, low, 0.2)}})]).save(tmp_path / "b")
    with warnings.catch_warnings(record=True, action="always") as caught:
        isv.load_bundle(tmp_path / "b")
    assert ["not clearly better" in str(warning.message) for warning in caught] == [True] * n_warnings


def test_a_sum_of_bundles_keeps_its_verdict_and_none_of_its_parts_does(llama, monkeypatch, tmp_path):
    script_quiz(monkeypatch, lambda i, steering: not (steering and i % 2))
    both = isv.steer(llama.vectors, (0, 1)) + isv.steer(llama.vectors, (2, 3))
    found = isv.Run(llama.model, llama.concept).compare(methods=[], bundles={"both": both}, scorer=letters, **SMALL)
    with pytest.warns(UserWarning, match="broke its search's limits"):
        chosen = isv.load_bundle(found.bundles["both-promote"].save(tmp_path / "both"))
    others = isv.Bundle(chosen.parts[:1]), isv.Bundle(chosen.parts[:1]) + isv.steer(llama.vectors, (2, 3))
    assert recorded_effect(chosen, ModelAdapter(llama.model)).limits == "failed"
    assert [recorded_effect(other, ModelAdapter(llama.model)) for other in others] == [None, None]


def test_a_bundle_from_another_split_may_have_seen_the_test_rows(llama):
    bundle, concept = isv.iti(llama.vectors, 2, 1), llama.concept
    with warnings.catch_warnings(action="error", category=UserWarning):
        isv.evaluate(llama.model, concept, {"mine": bundle}, letters)
    with pytest.warns(UserWarning, match="mine was fitted on another split"):
        isv.evaluate(llama.model, replace(concept, train=concept.test, test=concept.train), {"mine": bundle}, letters)


def test_without_a_quiz_the_figure_shows_what_steering_adds_to_the_usual_loops(model, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.02 * bool(steering), usual=0.3)
    run = isv.Run(model, constructed.concept())
    figure = run.compare(scorer="likelihood", methods="iti-rrf", min_capability=0, **SMALL).plot()
    assert {x for trace in figure.data if trace.mode == "lines+markers" for x in np.round(trace.x, 9)} == {0, 0.02}


def test_a_search_that_no_quiz_could_limit_says_so(model, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: i % 2)
    found = isv.Run(model, constructed.concept()).compare(scorer="likelihood", methods="iti", **SMALL)
    assert "not measured on validation, so it limited no choice:" in " ".join(found.summary().split())


def test_nothing_is_best_where_every_setting_wrecks_the_model(model, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: not steering)
    found = isv.Run(model, constructed.concept()).compare(scorer="likelihood", methods="caa,iti-rrf", **SMALL)
    assert (found.bundles, found.table.best.any(), "none is best" in found.summary()) == ({}, False, True)
    assert "No method" in found.plot().to_json()


def test_mending_a_loop_is_no_effect_and_making_one_is_a_loss():
    evaluator = SimpleNamespace(scorer=SimpleNamespace(scale=(0.0, 1.0)))
    unsteered = isv.Outcome(np.full(4, 0.5), flagged=np.array([True, True, False, False]))
    steered = isv.Outcome(np.full(4, 0.5), flagged=np.array([True, False, True, False]))
    for goal in ("promote", "suppress"):
        assert effects(evaluator, steered, unsteered, goal).tolist() == [0, 0, -0.5, 0]


def test_a_prompts_likelihood_and_drift_equal_plain_hugging_face(llama):
    (row,) = isv.evaluate(llama.model, llama.concept, {"prompted": "Be glad."}, "likelihood").itertuples()

    def log_probs(question, answer, system):
        chat = [{"role": "system", "content": "Be glad."}] * system + [{"role": "user", "content": question}]
        ids = llama.model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return llama.plain.run([*ids, *answer])[1][len(ids) - 1 : -1].log_softmax(-1)

    def mean_log_prob(question, text):
        answer = llama.plain.ids(question, text)[len(llama.plain.ids(question)) :]
        return log_probs(question, answer, True)[range(len(answer)), answer].mean()

    margins = [
        mean_log_prob(r.prompt, r.positive[0]) - mean_log_prob(r.prompt, r.negative[0]) for r in llama.concept.test
    ]
    assert row.score == pytest.approx(float(torch.stack(margins).sigmoid().mean()), abs=1e-4)
    free, prompted = (
        log_probs("Why?", llama.plain.greedy("Why?", drift._N_TOKENS), system) for system in (False, True)
    )
    assert row.drift == pytest.approx(float((free.exp() * (free - prompted)).sum(-1).mean()), rel=1e-3)


@pytest.mark.parametrize("steerings", [{}, "Be glad.", {"a": 3}, {"a": " "}, {"a": Path("bundle")}])
def test_evaluate_names_what_it_cannot_take(llama, steerings):
    with pytest.raises(isv.IsvLensError, match=r"evaluate takes|must be a bundle|the prompt a"):
        isv.evaluate(llama.model, llama.concept, steerings, "likelihood")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": "caa,itti"}, "has no 'itti'"),
        ({"methods": "baseline"}, "nothing to compare"),
        ({"methods": "caa", "describe": "cheer"}, "leaves out"),
        ({"describe": " "}, "blank"),
        ({"layers": [2]}, "2"),
        ({"scorer": "choice"}, "cannot score a prompt"),
        ({"rule": "paper"}, "iti --rule paper"),
        ({"bundles": {"iti": isv.Bundle()}}, "cannot be called"),
        ({"bundles": {"../mine": isv.Bundle()}}, "cannot be called"),
        ({"bundles": [isv.Bundle()]}, "is empty"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(known, monkeypatch, options, cause):
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    with pytest.raises(InputError, match=cause):
        isv.Run(known, constructed.concept()).compare(**options)
