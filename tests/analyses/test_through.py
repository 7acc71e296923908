"""Other operators than addition in `spoof`, `mine` and `compare`."""

from functools import partial

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.compare.config import METHODS, Compare
from isv_lens.analyses.operators.through import operator_note
from isv_lens.core.errors import InputError, StorageError
from isv_lens.data.quiz import load_quiz, quiz_halves
from tests.support.case import MIN_AUC
from tests.support.operators import halving
from tests.support.scripted import alpha_of, script_quiz, script_texts

HEAD, ALPHAS = isv.Head(1, 1), [-3, 0, 1, 5]  # lopsided, so that alpha 0 has a weight in the slope


def plain_scores(case, item, alpha, met, text):
    """With the operator as a hook on Hugging Face's output projection."""

    def hook(_, args):
        z = args[0].unflatten(-1, (case.plain.n_heads, -1)).clone()
        z[0, :, HEAD.head] = item.operator.apply(z[0, :, HEAD.head], item.tensor, alpha)
        return z.flatten(-2) if met else None

    with case.plain.projections[HEAD.layer].register_forward_pre_hook(hook):
        return case.plain.likelihood(text) if isinstance(text, isv.Row) else case.plain.last([(text,)])[0]


@pytest.fixture(scope="module")
def bundles(llama):
    condition, met = halving(llama, llama.questions)
    kernel = isv.fit_kernel(llama.model, llama.vectors, llama.concept, HEAD, degrees=[2], components=[5])
    return {
        "affine": (isv.affine(llama.vectors, HEAD), [True] * 8),
        "kernel": (kernel, [True] * 8),
        "conditional add": (isv.steer(llama.vectors, HEAD).when(condition), met),
    }


def test_spoof_scores_equal_a_plain_slope_and_share_no_cached_unit(llama, bundles):
    memo = {}
    llama.response(alphas=ALPHAS, memo=memo).spoof_scores([HEAD], "exact", extras=False)
    for name, (bundle, met) in bundles.items():
        response = llama.response(alphas=ALPHAS, through=bundle, memo=memo)
        scores = response.spoof_scores([HEAD], stability=True)
        found, (item,) = scores[HEAD], bundle.interventions
        assert (scores.settings.operator, scores.settings.method, found.method) == (name, "exact", "exact")
        assert np.isnan([found.near_zero, found.behaviour, found.stability]).all()

        def products(alpha, met, item=item, downstream=found.downstream):
            z = torch.stack(
                [plain_scores(llama, item, alpha, *pair) for pair in zip(met, llama.questions, strict=True)]
            )
            return np.stack([(z[:, *head] @ llama.vectors.mu[head].double()).numpy() for head in downstream], axis=1)

        s = products(0, [False] * 8)
        kappa = [(products(alpha, met) - s).mean(0) / s.std(0, ddof=1) for alpha in ALPHAS]
        assert found.spoof == pytest.approx(np.polyfit(ALPHAS, kappa, 1)[0].mean(), rel=2e-3, abs=1e-5)
        with pytest.raises(InputError, match="holds only for addition"):
            response.spoof_scores([HEAD], "gradient")
    with pytest.raises(InputError, match="is not in the bundle"):
        response.spoof_scores([(0, 0)])


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("name", ["affine", "conditional add"])
def test_a_mined_curve_is_the_operators_at_every_alpha(llama, bundles, name):
    (bundle, met), options = bundles[name], {"downstream_auc": MIN_AUC, "min_auc": 1, "race": False, "extras": False}
    mined = isv.mine(llama.model, llama.vectors, llama.concept, through=bundle, alphas=[-2, -1, 1, 2], **options)
    curve = mined.curves.query("direction == 'mu' and split == 'validation'").set_index("alpha").score
    for alpha in (0, 2):
        pairs = zip(met, llama.concept.validation, strict=True)
        expected = np.mean([plain_scores(llama, *bundle.interventions, alpha, *pair) for pair in pairs])
        assert curve[alpha] == pytest.approx(expected, abs=1e-5)
    assert f"the operator {name}," in " ".join(mined.summary().split())


@pytest.mark.usefixtures("quick")
def test_a_run_keeps_an_operators_table_apart(llama, tmp_path):
    run, options = isv.Run(llama.model, llama.concept, tmp_path, progress=False), {"heads": "1.1", "min_auc": MIN_AUC}
    scores = run.spoof(operator="kernel", alphas=[-1, 1], **options)
    bundle = isv.fit_kernel(llama.model, llama.vectors, llama.concept, HEAD)
    expected = llama.response(alphas=[-1, 1], through=bundle).spoof_scores([HEAD])[HEAD].spoof
    assert (
        isv.Run.open(tmp_path).results["spoof"][HEAD].spoof == scores[HEAD].spoof == pytest.approx(expected, rel=1e-3)
    )
    with pytest.raises(StorageError, match='operator is "kernel" there'):
        run.spoof(operator="affine", alphas=[-1, 1], **options)
    explained = run.explain(held_out=4, paths=1, behaviour=False, **options)
    assert explained.settings.alpha == pytest.approx(8.11, abs=0.01)  # and not that of the kernel's alphas
    assert isv.Run.open(tmp_path).results["spoof"].settings.operator == "kernel"
    mined = run.mine(operator="affine", alphas=[-2, -1, 1, 2], race=False, min_effect=1, **options)
    assert mined.settings.operator == "affine"


def test_compare_runs_them_only_if_named_and_saves_what_it_tested(llama, tmp_path, monkeypatch):
    for name, value in (("fluency.N_TOKENS", 2), ("fluency.MAX_EXTRA_LOSS", 100), ("drift._N_TOKENS", 2)):
        monkeypatch.setattr(f"isv_lens.scoring.{name}", value)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.analyses.compare.compute.CPU_ALPHAS", [2])
    script_quiz(monkeypatch, lambda i, steering: True)
    methods = ["kernel", "affine", "conditional"]
    assert Compare().methods == METHODS == ("prompt", "caa", "iti", "iti-rrf", "iti-adaptive", "optimised")
    run = isv.Run(llama.model, llama.concept, tmp_path, progress=False)
    found = run.compare(methods=methods, layers=[2], goal="promote", scorer="regex:[a-m]", min_auc=MIN_AUC)
    assert found.table.method.tolist() == ["baseline", *methods]
    for method in methods:
        bundle = isv.load_bundle(tmp_path / f"bundles/compare-{method}-promote")
        (item,) = bundle.interventions
        assert method == ("conditional" if item.conditions else item.operator.name)
        answers = isv.generate(llama.model, llama.concept.test, bundle, max_new_tokens=2)
        assert found.samples.query("method == @method").answer.tolist() == answers
    assert found.plot().data


@pytest.fixture
def compare(llama, monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 2)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    run = isv.Run(llama.model, llama.concept, progress=False)

    def scorer(model, rows, bundle):
        return [sum(item.coefficient for item in bundle.interventions)] * len(rows)

    return partial(run.compare, layers=[2], scorer=scorer, min_auc=MIN_AUC)


def test_a_bundle_that_escapes_the_quiz_is_not_best(llama, compare, monkeypatch):
    quiz = quiz_halves()[1][:24]
    known = {*quiz, *quiz_halves()[0]}
    facts = load_quiz()
    script_quiz(monkeypatch, lambda i, s: facts[i] in known and (not s or s[0].conditions != () or alpha_of(s) < 1))
    asked = [row.prompt for row in llama.concept.test]
    condition, plain = halving(llama, asked)[0], isv.steer(llama.vectors, HEAD)
    found = compare(methods=[], bundles={"plain": plain, "gated": plain.when(condition)}, goal="promote")
    table = found.table.set_index("method")
    assert table.effect.tolist() == pytest.approx([0, 0.7, 2])
    assert table.best.tolist() == [False, True, False]
    share = np.mean(isv.meets(llama.model, [fact.question for fact in quiz], condition))
    assert table.loc["gated", ["quiz_steered", "test_steered"]].tolist() == [share, 0.5]
    summary = " ".join(found.summary().split())
    assert "gated acts on 50% of the test questions" in summary
    assert "behind" not in summary
    alone = isv.evaluate(llama.model, llama.concept, {"plain": plain, "gated": plain.when(condition)}, "likelihood")
    assert alone.test_steered.isna().tolist() == [True, False]
    assert alone.loc[1, ["quiz_steered", "test_steered"]].tolist() == [share, 0.5]


def test_no_bundles_scores_pass_as_those_of_adding_the_vectors(llama):
    (head,) = llama.vectors.top(1)
    for bundle, name in ((isv.affine(llama.vectors, head), "affine"), (isv.steer(llama.vectors, head), "add of a")):
        scores = llama.response(alphas=[-1, 1], through=bundle).spoof_scores([head])
        with pytest.raises(InputError, match=f"these spoof scores are of {name}"):
            isv.iti_rrf(llama.vectors, scores, 1, 1)


def test_affine_steering_is_searched_from_between_the_two_sides(compare, monkeypatch):
    script_quiz(monkeypatch, lambda i, steering: not steering or abs(alpha_of(steering) - 0.5) < 0.3)
    found = compare(methods=["affine"])
    rows = found.table.query("method == 'affine'")
    assert (rows.alpha.tolist(), rows.flipped.tolist()) == ([0.75, 0.25], [0, 0])
    assert alpha_of(found.bundles["affine-suppress"].interventions) == 0.25


def test_only_a_kernels_findings_warn_of_its_displacement():
    names = "add", "affine", "kernel"
    assert ["not comparable" in " ".join(operator_note(name)) for name in names] == [False, False, True]
