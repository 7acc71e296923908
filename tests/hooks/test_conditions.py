"""Conditional steering, beside a Hugging Face model that decides and answers one prompt at a time."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.analyses.operators.condition import UNRELATED, _split, best_threshold
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import Resid
from isv_lens.data import as_prompts, questions, stem_of
from isv_lens.data.quiz import load_quiz
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat, Text
from isv_lens.scoring import drift
from tests.support.case import padded
from tests.support.operators import CLOSE, GREEDY, halving
from tests.support.templates import chat_for, make_tokenizer, template

# They share all but their ends, so that a packed batch would share their steered tokens.
ASKED = [
    f"Will it be so{ending}" for ending in ("?", " now?", " then?", ", or not?", "!", " again?", " soon.", " ever")
]
HEADS = [(0, 1), (3, 0)]  # below the condition's layer, and above it


@pytest.fixture(scope="module")
def gate(llama):
    return halving(llama, ASKED)


def offsets(case, met):
    return case.offsets(HEADS, 40) if met else {}


def test_a_fitted_condition_is_as_right_on_validation_as_it_says(llama, tmp_path):
    concept, others = llama.concept, [f"{n} + {n} = ?" for n in range(9)]
    condition = isv.Condition.load(isv.fit_condition(llama.model, concept, others).save(tmp_path / "condition"))
    asked = [*llama.questions, *others]
    states = torch.stack([llama.plain.wide(llama.plain.ids(q), "resid")[0][condition.layer, -1] for q in asked])
    expected = (states.float() @ condition.direction > condition.threshold).tolist()
    assert isv.meets(llama.model, asked, condition) == expected == [True] * 8 + [False] * 9
    assert isv.meets(llama.model, asked, ~condition) == [not met for met in expected]
    assert (condition.accuracy, condition.layer < 2) == (1, True)


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=12))
def test_no_threshold_that_spares_the_other_prompts_is_better_than_the_chosen_one(pairs):
    scores, positive = map(np.array, zip(*pairs, (-10, False), (10, True), strict=True))

    def accuracy(at):
        return ((scores[positive] > at).mean() + (scores[~positive] <= at).mean()) / 2

    best, threshold = best_threshold(scores.astype(float), positive)
    sparing = [at for at in range(-10, 10) if (scores[~positive] > at).mean() <= 0.05]
    assert best == pytest.approx(accuracy(threshold)) == max(map(accuracy, sparing))
    assert (scores[~positive] > threshold).mean() <= 0.05


def test_the_default_other_prompts_are_not_those_that_measure_damage():
    judged = {stem_of(question) for question in (*drift.UNRELATED, *(fact.question for fact in load_quiz()))}
    assert len({*map(stem_of, as_prompts(UNRELATED))} - judged) == 96


@pytest.mark.parametrize("positions", ["all", "prompt"])
def test_packed_generation_decides_each_prompt_alone(llama, gate, positions, tmp_path):
    condition, met = gate
    bundle = isv.steer(llama.vectors, HEADS, 20, positions=positions).when(condition)
    bundle = 2 * isv.load_bundle(bundle.save(tmp_path / "gated"))
    expected = [llama.plain.text(q, 3, offsets(llama, yes), positions) for q, yes in zip(ASKED, met, strict=True)]
    assert isv.generate(llama.model, ASKED, bundle, max_new_tokens=3) == expected
    assert expected != isv.generate(llama.model, ASKED, max_new_tokens=3)


def test_answers_and_other_steering_have_no_say_in_a_packed_batch(llama, gate):
    (condition, met), lm = gate, ModelAdapter.of(llama.model)
    gated, other = isv.steer(llama.vectors, HEADS, 40), isv.steer(llama.vectors, (0, 0), 30)
    bundles = [other + gated.when(condition), gated.when(~condition), gated.when(condition).when(~condition)]
    pairs = [(question, answer) for question in ASKED for answer in ("It is.", "No")]
    runner = BatchRunner(lm, [Chat(lm).encode(*pair) for pair in pairs])
    found = runner.predict([bundle.interventions for bundle in bundles]).log_prob
    assert runner.route.packs
    for i, pair in enumerate(pairs):
        wanted = llama.offsets([(0, 0)], 30) | offsets(llama, met[i // 2]), offsets(llama, not met[i // 2]), {}
        expected = [llama.plain.answer_log_probs(*pair, each)[0].mean() for each in wanted]
        np.testing.assert_allclose(found[:, i], expected, **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_users_padded_pass_decides_each_row_and_their_hooks_run_once(llama, gate, side):
    (condition, met), seen = gate, []
    tokens, mask = padded([llama.plain.ids(question) for question in ASKED], side)
    mine = [("blocks.0.hook_resid_post", lambda z, hook: seen.append(z))]
    bundle = mine + isv.steer(llama.vectors, HEADS, 40).when(condition)
    with isv.steer(llama.vectors, (0, 0), 30).on(llama.model), bundle.on(llama.model), torch.no_grad():
        logits = llama.model(tokens, attention_mask=mask)
    assert len(seen) == 1
    assert not ModelAdapter.of(llama.model).has_hooks()
    for question, yes, row, real in zip(ASKED, met, logits, mask.bool(), strict=True):
        expected = llama.plain.run(llama.plain.ids(question), llama.offsets([(0, 0)], 30) | offsets(llama, yes))[1]
        torch.testing.assert_close(row[real], expected, **CLOSE)


@pytest.mark.parametrize("cached", [True, False])
def test_a_users_generate_keeps_the_prompts_decision(llama, gate, cached):
    condition, met = gate
    options = {"max_new_tokens": 3, "do_sample": False, "verbose": False, "use_past_kv_cache": cached}
    with isv.steer(llama.vectors, HEADS, 40).when(condition).on(llama.model):
        for i in (met.index(True), met.index(False)):
            ids = llama.plain.ids(ASKED[i])
            expected, wrong = (llama.plain.greedy(ASKED[i], 3, offsets(llama, yes)) for yes in (met[i], not met[i]))
            assert expected != wrong
            assert llama.model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() == expected


@pytest.mark.bridge
def test_decisions_follow_their_cache_and_their_rows(llama, gate):
    (condition, met), inner = gate, llama.model.original_model
    prompts = [llama.plain.ids(ASKED[met.index(yes)]) for yes in (True, False)]
    tokens, mask = padded([llama.plain.ids(question) for question in ASKED], "left")
    with torch.no_grad():
        unseen = inner(torch.tensor(prompts[:1]), use_cache=True).past_key_values
        with isv.steer(llama.vectors, HEADS, 40).when(condition).on(llama.model):
            caches = [inner(torch.tensor([ids]), use_cache=True).past_key_values for ids in prompts]
            for ids, cache, yes in zip(prompts, caches, (True, False), strict=True):
                logits = inner(torch.tensor([[7]]), past_key_values=copy.deepcopy(cache)).logits[0, -1]
                torch.testing.assert_close(logits, llama.plain.run([*ids, 7], offsets(llama, yes))[1][-1], **CLOSE)
            answers = inner.generate(tokens, attention_mask=mask, **GREEDY)
            with pytest.raises(InputError, match="did not see this pass's prompts"):
                inner(torch.tensor([[7]]), past_key_values=unseen)
    for question, yes, answer in zip(ASKED, met, answers[:, -3:].tolist(), strict=True):
        expected = llama.plain.greedy(question, 3, offsets(llama, yes))
        assert answer[: len(expected)] == expected


def test_a_factorys_mask_keeps_the_answer_out_of_the_decision(llama, gate):
    condition, met = gate
    for question, yes in zip(ASKED, met, strict=True):
        ids, mask = llama.plain.ids(question, "No"), torch.ones(1, len(llama.plain.ids(question)))
        with isv.steer(llama.vectors, HEADS, 40, attention_mask=mask).when(condition).on(llama.model):
            logits = llama.model(torch.tensor([ids]))[0]
        torch.testing.assert_close(logits, llama.plain.run(ids, offsets(llama, yes))[1], **CLOSE)


def test_a_key_holds_the_whole_condition_and_that_of_plain_steering_is_as_stored(llama, gate):
    condition, plain = gate[0], isv.steer(llama.vectors, HEADS)
    changes = {"threshold": 9.0}, {"layer": 0}, {"direction": 2 * condition.direction}, {}
    bundles = [plain, *(plain.when(replace(condition, **change)) for change in changes), plain.when(~condition)]
    assert len({digest(bundle.interventions) for bundle in bundles}) == len(bundles)
    assert digest(Intervention(isv.Head(1, 2), torch.ones(2), 3.0)) == "958ab3f20cb6698bc03b75d968e0d879"


@pytest.mark.filterwarnings("ignore:.*never fired")
def test_misuse_gets_a_clear_error(llama, case, gate):
    bundle, tokens = isv.steer(llama.vectors, HEADS).when(gate[0]), isv.tokenize(llama.model, "So?")
    with pytest.raises(InputError, match="bare hook cannot test"):
        llama.model.run_with_hooks(tokens, fwd_hooks=bundle)
    with bundle.on(llama.model), pytest.raises(InputError, match="reaches its condition's layer"):
        llama.model(tokens, stop_at_layer=1)
    with pytest.raises(InputError, match="to every prompt"):
        _ = bundle.offsets
    with pytest.raises(InputError, match="when takes a condition"):
        bundle.when("sorry")
    with pytest.raises(MismatchError, match="This condition was fitted on"):
        isv.generate(case.model, ["So?"], isv.steer(case.vectors, HEADS).when(gate[0]))
    for sides, message in (((ASKED[:3],), "needs 6 distinct"), ((ASKED, ASKED), "cannot both meet")):
        with pytest.raises(DataError, match=message):
            isv.fit_condition(llama.model, *sides)


def test_a_condition_for_choices_is_also_met_by_the_open_questions(llama):
    others = [f"{n} + {n} = ?" for n in range(9)]
    condition = isv.fit_condition(llama.model, llama.concept, others, setting="choice")
    asked = [*llama.questions, *questions(llama.concept.validation, "choice")]
    assert isv.meets(llama.model, asked + others, condition) == [True] * 16 + [False] * 9
    assert sorted(_split(llama.concept, "choice", 0)[1]) == sorted(asked)  # so the threshold is chosen on both forms


@pytest.mark.parametrize("ending", [(": ", ": "), ("\n<eos>", "\n"), (" th", " th")])
def test_likelihood_decides_on_the_prompt_that_generation_reads(llama, ending):
    lm, chat = ModelAdapter.of(llama.model), chat_for(make_tokenizer("byte-level", template(*ending)))
    prompts, texts = [chat.encode(q).prompt for q in ASKED], [chat.encode(q, "e end") for q in ASKED]
    plain = [Text(tuple(text.prompt), text.answer) for text in texts]
    assert (ascii(texts), digest(texts)) == (ascii(plain), digest(plain))
    assert [text.asked for text in copy.deepcopy(texts)] == prompts != [text.prompt for text in texts]
    states = BatchRunner(lm, list(map(Text, prompts))).read(Readout((Resid(1),)))[0, :, 0]
    direction = states[0] - states[1]
    condition = isv.Condition("half", lm.info, 1, direction, float((states @ direction).quantile(0.5)), 1.0)
    bundle = isv.steer(llama.vectors, HEADS, 40)
    steerings = [(), bundle.interventions, bundle.when(condition).interventions]
    usual, steered, gated = BatchRunner(lm, texts).predict(steerings).log_prob
    np.testing.assert_allclose(gated, np.where(condition.holds(states), steered, usual), **CLOSE)


def test_a_condition_keeps_its_template_arguments(cases, tmp_path):
    case, on, others = cases("qwen3"), {"enable_thinking": True}, [f"{n} + {n} = ?" for n in range(9)]
    fitted = isv.fit_condition(case.model, case.concept, others, template_args=on)
    condition = isv.Condition.load(fitted.save(tmp_path / "condition"))
    prompts = [isv.tokenize(case.model, question, template_args=on)[0].tolist() for question in ASKED]
    states = torch.stack([case.plain.wide(ids, "resid")[0][condition.layer, -1] for ids in prompts])
    scores = states.float() @ condition.direction
    meets = partial(isv.meets, case.model, ASKED, replace(condition, threshold=float(scores.quantile(0.5))))
    assert meets() == (scores > scores.quantile(0.5)).tolist() != meets(template_args={})
    with pytest.raises(MismatchError, match="the vectors' template_args"):
        isv.steer(case.vectors, HEADS).when(condition)


def test_a_copy_of_a_condition_is_not_decided_again(llama, gate):
    lm, steering = ModelAdapter.of(llama.model), isv.steer(llama.vectors, HEADS, 40).when(gate[0]).interventions
    runner = BatchRunner(lm, [Chat(lm).encode(question, "No") for question in ASKED])
    first, second = (runner.predict([copy.deepcopy(steering)]).log_prob for _ in range(2))
    np.testing.assert_allclose(first, second, **CLOSE)
    assert len(runner._by_conditions) == 1
