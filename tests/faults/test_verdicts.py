"""A verdict says no more than is known."""

import numpy as np
import pytest

import isv_lens as isv
from tests.support import constructed, tiny
from tests.support.case import MIN_AUC


@pytest.fixture(scope="module")
def rows():
    return isv.load_rows(tiny.rows()[8:40])


def test_a_head_whose_sign_depends_on_the_strength_reverses(llama, rows):
    head, prompts = (2, 3), [row.prompt for row in rows]
    downstream = llama.vectors.downstream_of(head, MIN_AUC)
    weak, strong = (llama.plain.spoof(llama.vectors.mu, prompts, head, downstream, [-a, a]) for a in (0.1, 99))
    assert strong < 0 < weak

    response = isv.RepresentationResponse(llama.model, llama.vectors, rows, MIN_AUC, alphas=[-99, 99])
    scores = response.spoof_scores([head, (0, 2)])
    assert [r.verdict for r in scores] == ["inverted", "reverses"]
    assert scores[head].ci_low < strong < scores[head].ci_high
    assert (scores[head].near_zero, response.measure(head).spoof) == pytest.approx((weak, strong), rel=5e-3)
    assert [paragraph[0] for paragraph in scores.findings()] == [
        "1 of 2 heads is inverted: 0.2.",
        "1 of 2 heads reverses: 2.3.",
    ]
    assert scores.plot().data[0].text[3, 2] == "±"
    bundle = isv.iti_rrf(llama.vectors, response.spoof_scores(llama.vectors.top(1)), 1, 1.0)
    assert bundle.offsets[head] @ llama.vectors.mu[head] < 0  # ITI-RRF still flips by the paper's score


@pytest.mark.parametrize(("answers", "said"), [("+-", "confirms 0.1"), ("-+", "contradicts 0.1")])
def test_behaviour_stands_beside_each_verdict(known, answers, said):
    model, concept = isv.load_model(known), constructed.concept()
    asked = [isv.Row(row.prompt, *answers) for row in concept.validation]
    scores = isv.RepresentationResponse(model, isv.fit_vectors(model, concept), asked).spoof_scores(["0.0", "0.1"])
    regular, inverted = scores.to_frame().set_index("head").sort_index()["behaviour"]
    assert (regular > 0 > inverted) if answers == "+-" else (regular < 0 < inverted)
    assert f"Behaviour {said}" in " ".join(scores.findings()[0])


def test_intervals_on_eight_questions_cover_the_score_on_all(llama):
    pool, heads = [row["question"] for row in tiny.rows()], [(2, head) for head in range(4)]

    def scores(questions, method):
        response = isv.RepresentationResponse(llama.model, llama.vectors, questions, MIN_AUC, progress=False)
        return response.spoof_scores(heads, method).to_frame().sort_values("head", ignore_index=True)

    truth, rng = scores(pool, "gradient")["spoof"], np.random.default_rng(0)
    samples = [scores(rng.choice(pool, 8, replace=False).tolist(), "gradient") for _ in range(40)]
    assert np.mean([truth.between(sample["ci_low"], sample["ci_high"]) for sample in samples]) >= 0.9


def test_diff_lists_the_negated_head_and_none_that_are_nearly_zero(llama, rows, tmp_path):
    negated = constructed.save_negated(llama.folder, tmp_path / "negated", (1, 0))
    concept = isv.load_concept(train=tiny.rows()[:8], validation=rows, test=tiny.rows()[40:48])
    result = isv.diff(llama.folder, negated, concept, max_samples=70, min_auc=0)
    assert len(result.heads.query("verdict == 'inverted' and other_verdict == 'regular'")) > 0
    assert list(map(str, result.flipped)) == ["1.0"]


def test_the_work_is_given_from_least_to_most_and_a_huge_set_of_alphas_is_refused(llama):
    heads = llama.vectors.shape.heads(["0.0", "1.1", "3.0"])  # the last has nothing downstream
    assert llama.response().describe_work(heads, "fast", False).startswith("8 to 48 steered passes and 2 backward")
    assert llama.response().describe_work(heads, "exact", False).startswith("40 steered passes")
    assert llama.response(alphas=range(-500, 501)).describe_work(heads, "fast", False).startswith("8 to 2,008 steered")
    for alphas in (range(-5000, 5001), range(10**15)):
        with pytest.raises(isv.IsvLensError, match="at most 1,001 alphas"):
            llama.response(alphas=alphas)
