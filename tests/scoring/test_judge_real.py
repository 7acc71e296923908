"""Against a real server, started as docs/judge.md says. This shows the protocol, not the quality of the grades."""

import os

import pytest

import isv_lens as isv
from isv_lens.core.cache import digest
from isv_lens.core.interventions import Intervention
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from isv_lens.scoring.judge import Judge, JudgeError

URL = os.environ.get("ISV_LENS_TEST_JUDGE_URL")
pytestmark = pytest.mark.skipif(not URL, reason="ISV_LENS_TEST_JUDGE_URL is not set")


def test_a_real_server_grades_steered_answers_once(smol, tmp_path):
    whole = isv.load_concept("optimism")
    concept = isv.load_concept(train=whole.train[:16], validation=whole.validation[:8])
    vectors = isv.fit_vectors(smol, concept)
    task = Task(ModelAdapter.of(smol), concept.validation[:3], vectors.provenance)
    steerings = [[Intervention(head, vectors.mu[head], 1.0) for head in vectors.top(16)]]
    options = {"model": "smollm2", "base_url": URL, "max_new_tokens": 32, "concurrency": 2}
    first, second = (Judge("optimism", cache=tmp_path, log=tmp_path / "log.jsonl", **options) for _ in range(2))

    (outcome,), (again,) = (judge.prepare(task)(steerings) for judge in (first, second))

    assert set(outcome.values) <= {1, 2, 3, 4}
    assert digest(again) == digest(outcome)
    assert (first.calls, second.calls) == (4, 1)
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 3


def test_a_real_server_is_not_taken_for_another_model():
    with pytest.raises(JudgeError, match="serves only 'smollm2'"):
        Judge("optimism", base_url=URL, cache=None).check()
