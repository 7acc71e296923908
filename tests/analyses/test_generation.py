import json
import shutil
from collections import Counter

import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, SlowRouteWarning
from isv_lens.engine import Request, Sampling, decode
from isv_lens.engine.steppers import CachedStepper
from isv_lens.models.adapter import ModelAdapter
from tests.support.plain import Plain


def test_each_stored_end_token_stops_its_own_row(cases, tmp_path):
    case = cases("qwen2")
    free = [case.plain.greedy(question, 12) for question in case.questions[:4]]
    folder = shutil.copytree(case.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [free[0][2], free[1][7]]}))
    plain = Plain(folder)
    assert len({len(plain.greedy(question, 12)) for question in case.questions[:4]}) > 1
    found = isv.generate(isv.load_model(folder), case.questions[:4], max_new_tokens=12)
    assert found == [plain.text(question, 12) for question in case.questions[:4]]


def test_alpha_zero_is_unsteered_and_another_alpha_is_not(case):
    free, zero, steered = (
        isv.generate(case.model, case.questions, bundle, max_new_tokens=8)
        for bundle in (None, isv.iti(case.vectors, 8, 0), isv.iti(case.vectors, 8, 8))
    )
    assert free == zero != steered


def test_one_batch_holds_several_steerings(case):
    prompt, head = tuple(case.plain.ids(case.questions[0])), isv.Head(1, 1)
    requests = [Request(prompt, [case.vectors.intervention(head, alpha)]) for alpha in (-20, 0, 20)]
    found = decode(ModelAdapter(case.model), requests, Sampling(10))
    assert found == [tuple(case.plain.greedy(case.questions[0], 10, case.offsets([head], a))) for a in (-20, 0, 20)]
    assert len(set(found)) == 3


@pytest.mark.parametrize("batch_tokens", [None, 3])
def test_progress_shows_before_a_batch_ends_and_adds_up(llama, batch_tokens):
    requests, told = [Request(tuple(llama.plain.ids(question))) for question in llama.questions[:5]], []
    decode(ModelAdapter(llama.model), requests, Sampling(7), batch_tokens, told.append)
    assert (sum(told), min(told) >= 0, max(told) < 2) == (pytest.approx(5), True, True)


def test_sampling_is_seeded_whatever_the_batch(case):
    def sample(**options):
        return isv.generate(case.model, case.questions, max_new_tokens=6, temperature=1.0, **options)

    assert sample() == sample(batch_tokens=1) != sample(seed=1)


def test_samples_follow_the_models_distribution(case):
    ids = case.plain.ids("Hm?")
    expected = (case.plain.run(ids)[1][-1] / 0.2).softmax(-1)
    requests = [Request(tuple(ids), (), stream) for stream in range(1000)]
    counts = Counter(decode(ModelAdapter(case.model), requests, Sampling(1, 0.2)))
    for token in expected.topk(3).indices.tolist():
        assert counts[token,] / 1000 == pytest.approx(float(expected[token]), abs=0.05)


@pytest.mark.parametrize("positions", ["all", "last", "generated"])
def test_the_users_own_hooks_run_during_generation(case, positions):
    def push(z, hook):
        return z + 9 * case.vectors.mu[0] * torch.tensor([1.0, 0, 0, 0])[:, None]

    ours = isv.steer(case.vectors, (2, 1), 15, positions=positions)
    with pytest.warns(SlowRouteWarning, match="hooks"):
        found = isv.generate(case.model, case.questions[:3], ours + [("blocks.0.attn.hook_z", push)], max_new_tokens=8)
    assert found == isv.generate(
        case.model, case.questions[:3], ours + isv.steer(case.vectors, (0, 0), 9), max_new_tokens=8
    )


def test_bad_input_is_named(case):
    with pytest.raises(DataError, match="300 more to generate"):
        isv.generate(case.model, "Hm?", max_new_tokens=300)
    with pytest.raises(InputError, match="max_new_tokens"):
        isv.generate(case.model, "Hm?", max_new_tokens=0)
    with pytest.raises(InputError, match="probe"):
        isv.generate(case.model, "Hm?", isv.record_inner_products(case.vectors, (0, 0)))
    with (
        isv.steer(case.vectors, (0, 0), positions="last").on(case.model),
        pytest.raises(InputError, match="argument"),
    ):
        isv.generate(case.model, "Hm?")


@pytest.mark.parametrize("steps_at_once", [1, 5])
def test_packed_prompts_give_each_row_its_plain_text(each, monkeypatch, steps_at_once):
    monkeypatch.setattr("isv_lens.engine.live_batch._steps_at_once", lambda lm: steps_at_once)
    head, questions = isv.Head(1, 1), each.questions[:4]
    rows = [(question, alpha) for question in questions for alpha in (-20, 0, 20)]
    steerings = {alpha: [each.vectors.intervention(head, alpha)] for _, alpha in rows}
    requests = [
        Request(tuple(each.plain.ids(question)), steerings[alpha], 0, lambda answer, n=2 + i % 7: len(answer) == n)
        for i, (question, alpha) in enumerate(rows)
    ]
    expected = [
        tuple(each.plain.greedy(q, min(7, 2 + i % 7), each.offsets([head], a))) for i, (q, a) in enumerate(rows)
    ]
    assert decode(ModelAdapter(each.model), requests, Sampling(7), batch_tokens=64) == expected


@pytest.mark.parametrize(("steps_at_once", "temperature", "packed"), [(1, 0, True), (3, 1, False)])
def test_waiting_rows_take_the_places_of_finished_ones(each, monkeypatch, steps_at_once, temperature, packed):
    lm, head, sampling = ModelAdapter(each.model), isv.Head(1, 1), Sampling(11, temperature)
    questions = [each.questions[i % 5] + " So?" * (i % 3) for i in range(15)]
    steerings = [[each.vectors.intervention(head, 20, "generated")], [each.vectors.intervention(head, -20)], []]
    requests = [
        Request(tuple(each.plain.ids(question)), steerings[i // 5], i, lambda a, n=2 if i % 4 else 11: len(a) == n)
        for i, question in enumerate(questions)
    ]
    alone = [decode(lm, [request], sampling)[0] for request in requests]
    longest, lengths, refill = max(len(request.prompt) for request in requests) + 11, [], CachedStepper.refill

    def noting(self, *arguments):
        logits = refill(self, *arguments)
        lengths.append(self._tokens.shape[1])
        return logits

    monkeypatch.setattr(CachedStepper, "refill", noting)
    monkeypatch.setattr("isv_lens.engine.live_batch._steps_at_once", lambda lm: steps_at_once)
    monkeypatch.setattr("isv_lens.engine.decoding._LEAST_PACKED", 8 if packed else 99)
    monkeypatch.setattr("isv_lens.engine.decoding.cache_budget", lambda *_: 4 * longest)
    assert decode(lm, requests, sampling) == alone
    assert bool(lengths) == CachedStepper(lm).refills
    assert max(lengths, default=0) <= longest


@pytest.mark.parametrize("positions", ["prompt", "last", "generated"])
def test_packed_prompts_keep_position_modes_and_operators(case, positions):
    bundle = isv.steer(case.vectors, (2, 1), 15, positions=positions) + isv.ablate(case.vectors, (1, 0))
    questions = (case.questions * 2)[:9]
    alone = [isv.generate(case.model, question, bundle, max_new_tokens=4)[0] for question in questions]
    assert isv.generate(case.model, questions, bundle, max_new_tokens=4) == alone
