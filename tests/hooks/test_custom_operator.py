"""A non-linear operator that is defined outside the package."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core import storage
from isv_lens.core.cache import digest
from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Intervention, Readout, apply_edits, stack_edits
from isv_lens.core.sites import Point, Shape
from isv_lens.engine import BatchRunner, Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
MODES = ["all", "prompt", "last", "generated"]


class Gate(isv.Operator):
    name, scales = "gate", True
    condition: torch.Tensor
    sharpness: float = 1.0

    def apply(self, z, vector, strength):
        return z + strength * torch.tanh(self.sharpness * z @ self.condition)[:, None] * vector


@pytest.fixture(scope="module")
def vectors(llama):
    return isv.fit_vectors(llama.model, llama.concept, site="resid")


@pytest.fixture(scope="module")
def gate(vectors):
    return Gate(np.random.default_rng(0).normal(size=vectors.shape.d_head), 0.3)  # in fp64, as scikit-learn gives


def plain(case, vectors, gate, ids, n_prompt, strength, positions):
    """The stream and the logits, with the gate in layer 1 of the Hugging Face model."""
    where = dict(
        zip(MODES, [slice(None), slice(n_prompt), slice(n_prompt - 1, n_prompt), slice(n_prompt, None)], strict=True)
    )

    def edit(x):
        x = x.clone()
        for token in x[where[positions]]:
            token += strength * np.tanh(0.3 * token.numpy() @ gate.condition) * vectors.mu[1, 0]
        return x

    resid, _, logits = case.plain.wide(ids, "resid", {1: edit})
    return resid.float(), logits


@pytest.mark.parametrize("positions", MODES)
def test_hooks_equal_hugging_face_before_and_after_saving_and_scaling(llama, vectors, gate, positions, tmp_path):
    ids, n = llama.plain.ids("Is it so?", "It is so."), len(llama.plain.ids("Is it so?"))
    expected = plain(llama, vectors, gate, ids, n, 6, positions)[1]
    assert (expected - llama.plain.run(ids)[1]).abs().max() > 1e-2
    bundle = 2 * isv.intervene(vectors, 1, gate, 3, positions=positions, attention_mask=torch.ones(1, n))
    torch.testing.assert_close(llama.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=bundle)[0], expected, **CLOSE)
    loaded = isv.load_bundle(bundle.save(tmp_path / "gate"))
    assert repr(loaded) == repr(bundle)
    with loaded.on(llama.model):
        expected = plain(llama, vectors, gate, ids, len(ids), 6, positions)[1]
        torch.testing.assert_close(llama.model(torch.tensor([ids]))[0], expected, **CLOSE)


def test_it_runs_in_order_among_other_bundles_and_hooks(llama, vectors, gate):
    seen = []
    mine = [("blocks.1.hook_resid_post", lambda z, hook: seen.append(z[0]))]
    ours = isv.steer(vectors, 1, 2) + isv.intervene(vectors, 1, gate, 3) + isv.steer(vectors, 1, -1)
    llama.model.run_with_hooks(isv.tokenize(llama.model, "Is it so?"), fwd_hooks=mine + ours + mine)
    mu, condition = vectors.mu[1, 0], torch.tensor(gate.condition).float()
    expected = seen[0] + mu + 3 * torch.tanh(0.3 * (seen[0] + 2 * mu) @ condition)[:, None] * mu
    torch.testing.assert_close(seen[1], expected, **CLOSE)


def test_the_tuned_route_reads_predicts_and_generates_with_a_steering_in_each_row(llama, vectors, gate):
    """A fall back to the plain route warns, and that warning fails any test."""
    lm, recipes = ModelAdapter.of(llama.model), [*zip([20, -9, 30, -25], MODES, strict=True), (0, "all")]
    steerings = [isv.intervene(vectors, 1, gate, a, positions=p).interventions if a else () for a, p in recipes]
    texts = [Chat(lm).encode(question, answer) for question in llama.questions[:2] for answer in ("It is.", "No.")]
    runner = BatchRunner(lm, texts)
    read, predicted = runner.read(Readout((isv.Resid(3),)), steerings), runner.predict(steerings)
    assert runner.route.packs
    requests = [Request(text.prompt, steering) for steering in steerings for text in texts[::2]]
    answers = iter(decode(lm, requests, Sampling(4)))
    for i, recipe in enumerate(recipes):
        for j, text in enumerate(texts):
            resid, logits = plain(llama, vectors, gate, list(text.tokens), n := len(text.prompt), *recipe)
            torch.testing.assert_close(read[i, j, 0], resid[3, -1], **CLOSE)
            log_prob = logits.log_softmax(-1)[range(n - 1, len(logits) - 1), text.answer].mean()
            assert predicted[0][i, j] == pytest.approx(float(log_prob), abs=1e-4)
        for text in texts[::2]:
            answer, n = next(answers), len(text.prompt)
            best = plain(llama, vectors, gate, [*text.prompt, *answer], n, *recipe)[1][n - 1 :].argmax(-1).tolist()
            assert best[:-1] == list(answer)
            assert len(answer) == 4 or best[-1] in lm.end_tokens


def test_rows_can_leave_a_batch_and_gradients_reach_the_vector():
    torch.manual_seed(0)
    z, vector, gate = torch.randn(2, 3, 2, 5), torch.randn(5, requires_grad=True), Gate(torch.randn(5))
    steerings = [[Intervention(isv.Head(0, 1), vector, alpha, "all", gate)] for alpha in (1, 2, 3)]
    edits = {
        step: rows[torch.tensor([2, 1])] for step, rows in stack_edits(steerings, Shape(1, 2, 5))[Point(0)].items()
    }
    (gradient,) = torch.autograd.grad(apply_edits(z, edits, None).sum(), vector)
    expected = torch.tanh(z[:, :, 1] @ gate.condition).sum(1) @ torch.tensor([3.0, 2.0])
    torch.testing.assert_close(gradient, expected.expand(5))


def test_a_class_from_a_notebook_pickles_for_a_worker_that_cannot_import_it():
    class Shift(isv.Operator):
        name = "shift"
        by: torch.Tensor

        def apply(self, z, vector, strength):
            return z + strength * self.by

    packed = pytest.importorskip("ray.cloudpickle").dumps(Shift(torch.tensor([1.0, 2.0])))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).to('cpu').apply(1, None, 2).tolist())"
    done = subprocess.run([sys.executable, "-c", code], input=packed, capture_output=True, check=True)
    assert json.loads(done.stdout) == [3, 5]


def test_a_cache_key_follows_the_settings_the_arrays_and_the_definition(vectors, gate):
    def define():
        class Cell(Gate):
            name = "cell"

        return Cell(gate.condition, 0.3)

    def key(operator):
        return digest(isv.intervene(vectors, 1, operator).interventions)

    operators = [gate, replace(gate, sharpness=2), replace(gate, condition=-gate.condition), define(), define()]
    assert len(set(map(key, operators))) == len(operators)
    assert key(pickle.loads(pickle.dumps(gate))) == key(gate)


def test_a_name_is_replaced_only_by_running_its_definition_again(vectors, tmp_path):
    def cell():
        class Again(Gate):
            name = "again"

        return Again

    file = isv.intervene(vectors, [1, 2], cell()(torch.ones(32), torch.tensor(0.5))).save(tmp_path / "again")
    latest = cell()
    operator = isv.load_bundle(file).interventions[1].operator
    assert (type(operator), operator.sharpness.shape) == (latest, ())
    for taken in ("clamp", "again"):
        with pytest.raises(InputError, match="is taken"):
            type("Clamp", (isv.Operator,), {"name": taken})


@pytest.mark.parametrize("name", ["os.system", "leaves_a_mark", "leaves_a_mark.Gate", "leaves_a_mark:Gate"])
@pytest.mark.parametrize("bare", [True, False])
def test_a_stored_name_is_never_imported_or_run(vectors, name, bare, tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    (tmp_path / "leaves_a_mark.py").write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    record, arrays = isv.steer(vectors, 1).to_stored()
    stored = name if bare else {"name": name, "settings": {"command": f"touch {mark}"}, "arrays": {}}
    record["parts"][0]["interventions"][0]["operator"] = stored
    with pytest.raises(InputError, match="No operator is named"):
        isv.load_bundle(storage.save(tmp_path / "bundle", "a bundle", record, arrays))
    assert not mark.exists()


def test_misuse_gets_a_clear_error(llama, vectors, gate, tmp_path):
    class Unnamed(Gate):
        pass

    class Summed(isv.Operator):
        name = "summed"

        def apply(self, z, vector, strength):
            return z.sum(0)

    for operator, message in (("clmap", "No operator"), (Gate, "an instance"), (Unnamed(0), "must set a `name`")):
        with pytest.raises(InputError, match=message):
            isv.intervene(vectors, 1, operator)
    with pytest.raises(InputError, match="in the shape of z"):
        llama.model.run_with_hooks("Hm?", fwd_hooks=isv.intervene(vectors, 1, "summed"))
    with pytest.raises(InputError, match="can be scaled"):
        2 * isv.intervene(vectors, 1, Summed())
    with pytest.raises(InputError, match="condition cannot be stored"):
        isv.intervene(vectors, 1, Gate(print)).save(tmp_path / "bundle")
    with pytest.raises(InputError, match=r"operator 'gate'.*only additive"):
        isv.export(llama.model, isv.intervene(vectors, 1, gate), tmp_path / "exported")
