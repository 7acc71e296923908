"""Affine, kernel and manifold steering, beside scikit-learn and plain Hugging Face hooks."""

from dataclasses import fields, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from sklearn.decomposition import PCA

import isv_lens as isv
from isv_lens.analyses.operators.kernel import choose_kernel, kernel_pca
from isv_lens.analyses.operators.manifold import principal_subspace
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.data.values import coordinates_of
from tests.support.operators import CLOSE, kernel_steering

VALUES = ["up", "left", "down", "right"]
TEXTS = [{"question": f"{start} {value}?", "value": value} for start in ("Go", "Is it", "Look") for value in VALUES]


@pytest.fixture(scope="module")
def vectors(llama):
    return isv.fit_vectors(llama.model, llama.concept, site="resid")


@pytest.fixture(scope="module")
def manifold(llama):
    return isv.fit_manifold(llama.model, TEXTS, 1, cyclic=True, components=5)


def stream(case, texts):
    return torch.stack([case.plain.wide(case.plain.ids(*text), "resid")[0][1, -1] for text in texts])


def sides(case, rows):
    return [stream(case, [(r.prompt, a) for r in rows for a in getattr(r, side)]) for side in ("positive", "negative")]


@pytest.fixture(scope="module")
def operators(llama, vectors, manifold):
    """For each, a function from positions to a bundle at layer 1, and the same steering written plainly."""
    mu, origin = vectors.mu[1, 0], sides(llama, llama.concept.validation)[1].mean(0).float()
    kernel = kernel_steering(*sides(llama, llama.concept.train), 2, 5)
    z = stream(llama, [(row["question"],) for row in TEXTS]).numpy()
    pca = PCA(5, svd_solver="full").fit(z)
    centroids = pca.transform(z).reshape(3, 4, 5).mean(0)
    target = CubicSpline(range(5), [*centroids, centroids[0]], bc_type="periodic")(3.5)
    fit = partial(isv.fit_kernel, llama.model, vectors, llama.concept, 1, degrees=[2], components=[5])
    return {
        "affine": (
            partial(isv.affine, vectors, 1, 6),
            lambda x: x - ((x - origin) @ mu)[:, None] * mu / (mu @ mu) + 6 * mu,
        ),
        "kernel": (lambda **options: 2 * fit(1.5, **options), partial(kernel, alpha=3)),
        "manifold": (
            partial(manifold.to, 3.5),
            lambda x: x + torch.tensor((target - pca.transform(x.numpy())) @ pca.components_).float(),
        ),
    }


@pytest.mark.parametrize("positions", ["all", "prompt", "last", "generated"])
@pytest.mark.parametrize("name", ["affine", "kernel", "manifold"])
def test_saved_hooks_and_tuned_generation_equal_plain_hooks(llama, vectors, operators, name, positions, tmp_path):
    make, steer = operators[name]
    bundle = isv.load_bundle(make(positions=positions).save(tmp_path / name)) + isv.steer(vectors, 2, 0.5)

    def plain(ids, n):
        where = {"all": slice(None), "prompt": slice(n), "last": slice(n - 1, n), "generated": slice(n, None)}

        def edit(x):
            x = x.clone()
            x[where[positions]] = steer(x)[where[positions]]
            return x

        return llama.plain.wide(ids, "resid", {1: edit, 2: lambda x: x + 0.5 * vectors.mu[2, 0]})[2]

    answers = isv.generate(llama.model, llama.questions, bundle, max_new_tokens=3)  # enough to be packed
    for question, answer in list(zip(llama.questions, answers, strict=True))[::4]:
        n = len(ids := llama.plain.ids(question))
        for _ in range(3):
            ids.append(int(plain(ids, n)[-1].argmax()))
        assert answer == llama.plain.tokenizer.decode(ids[n:]).strip()
    masked = isv.Bundle([replace(part, attention_mask=torch.ones(1, n)) for part in bundle.parts])
    logits = llama.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=masked)[0]
    torch.testing.assert_close(logits, plain(ids, n), atol=5e-4, rtol=0)
    assert (logits - llama.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=masked[1:])[0]).abs().max() > 1e-2


def test_affine_steering_stacks_as_its_own_equation_says(llama):
    bundle, seen = isv.affine(llama.vectors, [(2, 0), (2, 3)], -2), []
    look = [("blocks.2.attn.hook_z", lambda z, hook: seen.append(z[0]))]
    llama.model.run_with_hooks("So?", fwd_hooks=look + bundle + look)
    for item in bundle.interventions:
        before, after = (z[:, item.site.head] for z in seen)
        torch.testing.assert_close(after, item.operator.apply(before, item.tensor, -2), **CLOSE)


@given(st.integers(0, 99), st.integers(1, 3), st.sampled_from([1, 5, 20]), st.floats(-2, 2))
def test_a_kernel_equals_scikit_learn_and_does_nothing_at_alpha_0(seed, degree, n_components, alpha):
    z = torch.randn(90, 24, generator=torch.Generator().manual_seed(seed)) + 3
    train, others = (z[:40] + 0.5, z[40:70]), z[70:]
    operator = kernel_pca(train, degree, n_components)
    expected = kernel_steering(*train, degree, n_components)(others, alpha)
    size = max(1, (expected - others).abs().max()) if degree == 3 else 1  # a cubic's step reaches 50
    torch.testing.assert_close(operator.apply(others, z[0], alpha), expected, atol=1e-4 * size, rtol=0)
    assert torch.equal(operator.apply(others, z[0], 0), others)
    far = operator.mean + torch.tensor([[100], [1000]]) * others[0]  # as an attention sink lies
    torch.testing.assert_close(*(operator.apply(far, z[0], 1) - far), atol=0.01, rtol=0)


def test_a_key_holds_every_field_of_an_operator(operators):
    for make, _ in operators.values():
        (item,) = make().interventions
        changed = [
            replace(item.operator, **{f.name: getattr(item.operator, f.name) + 1}) for f in fields(item.operator)
        ]
        assert len({digest(replace(item, operator=each)) for each in (item.operator, *changed)}) == len(changed) + 1


def test_kernel_steering_stays_on_a_parabola_that_a_straight_line_leaves():
    def on_curve(t):
        return torch.stack([t, 0.5 * t**2], dim=1)

    def off_curve(z):
        return float((z[:, 1] - 0.5 * z[:, 0] ** 2).abs().mean())

    t = torch.rand(3, 100, generator=torch.Generator().manual_seed(0))
    train, validation, (positive, negative) = ((on_curve(row), on_curve(row - 1)) for row in t)
    operator, gap = choose_kernel(train, validation)
    steered, straight = operator.apply(negative, None, 1), negative + train[0].mean(0) - train[1].mean(0)
    assert (operator.degree > 1, gap < 0.1) == (True, True)
    assert off_curve(steered) < off_curve(straight) / 4
    assert (steered - positive).norm(dim=1).mean() < (straight - positive).norm(dim=1).mean()


def test_the_linear_kernel_is_chosen_for_a_plain_shift():
    z = torch.randn(4, 100, 6, generator=torch.Generator().manual_seed(0))
    assert choose_kernel((z[0] + 2, z[1]), (z[2] + 2, z[3]))[0].degree == 1


def test_a_path_stays_on_a_circle_that_the_straight_line_cuts(manifold):
    angles, plane = np.arange(8) * np.pi / 4, np.linalg.qr(np.random.default_rng(0).normal(size=(32, 3)))[0].T
    points = np.c_[np.cos(angles), np.sin(angles)] @ plane[:2] + 5
    mean, basis = principal_subspace(points, 64)
    circle = {"coordinates": {str(i): i for i in range(8)}, "period": 8, "centroids": (points - mean) @ basis}
    circle = replace(manifold, mean=mean, basis=basis, **circle)
    start = torch.tensor(points[:1] + 3 * plane[2]).float()

    def radii(straight):
        items = [bundle.interventions[0] for bundle in circle.path("6", "2", straight=straight)]
        steered = (torch.cat([item.operator.apply(start, item.tensor, 1) for item in items]).numpy() - 5) @ plane.T
        np.testing.assert_allclose(steered[:, 2], 3, atol=1e-4)  # what the subspace misses is kept
        return np.hypot(*steered.T[:2])

    np.testing.assert_allclose(radii(False), 1, atol=0.005)
    assert radii(True).min() < 0.005


def test_a_trace_holds_the_plain_chances_and_is_drawn(llama, manifold, operators, tmp_path):
    loaded = isv.Manifold.load(manifold.save(tmp_path / "curve"))
    trace = loaded.trace(llama.model, TEXTS[:1], "right", "up", 3)
    n, steer = len(llama.plain.ids("Go up?")), operators["manifold"][1]
    table = trace.to_frame().set_index(["path", "coordinate"])
    for value in VALUES:
        ids = llama.plain.ids("Go up?", value)
        edits = {1: lambda x: torch.cat([x[: n - 1], steer(x[n - 1 : n]), x[n:]])}
        log_probs = llama.plain.wide(ids, "resid", edits)[2].log_softmax(-1)[range(n - 1, len(ids) - 1), ids[n:]]
        assert np.log(table.loc[("curve", 3.5), f"p({value})"]) == pytest.approx(float(log_probs.sum()), abs=1e-3)
    pd.testing.assert_frame_equal(table.loc["curve"].iloc[::2], table.loc["straight"].iloc[::2])
    assert [len(result.plot().data) for result in (loaded, trace)] == [2, 6]
    apart = replace(loaded, outputs=np.eye(4, 5))
    np.testing.assert_allclose(apart.stray(np.array([[0.5, 0, 0, 0.5, 0], [0, 0, 0, 0, 1]])), [0, 1], atol=1e-6)


def test_numbers_are_their_own_coordinates_and_one_that_begins_another_is_counted_once(llama):
    frame = pd.DataFrame({"Text": ["Age ten:", "Age one:", "Age four:"], "Value": [10.0, 1, 4]})
    curve = isv.fit_manifold(llama.model, frame, (2, 1), site="head")
    assert curve.coordinates == {"1": 1, "4": 4, "10": 10}
    np.testing.assert_allclose(curve.curve([1, 4, 10]), curve.centroids, atol=1e-9)

    def chance(value):
        encode = partial(llama.plain.tokenizer.encode, add_special_tokens=False)
        start, ids = ([llama.plain.tokenizer.bos_token_id, *encode(f"Age one:{end}")] for end in ("", f" {value}"))
        log_probs = llama.plain.run(ids)[1].double().log_softmax(-1)
        return float(log_probs[range(len(start) - 1, len(ids) - 1), ids[len(start) :]].sum().exp())

    np.testing.assert_allclose(curve.outputs[0, :3], [chance(1) - chance(10), chance(4), chance(10)], rtol=1e-3)
    with pytest.raises(InputError, match="runs from 1 to 10"):
        curve.to(11)


def test_misuse_gets_a_clear_error(llama, vectors, manifold):
    assert [*coordinates_of(isv.load_values("weekdays"), None)][::3] == ["Monday", "Thursday", "Sunday"]
    for texts, options, message in (
        ([{"text": "a"}], {}, "needs the field value"),
        ([{"text": "a", "value": float("nan")}], {}, "the value is empty"),
        ([{"text": "a", "value": "1,5"}], {}, "with a decimal point"),
        (TEXTS[:2], {}, "at least 3 values"),
        (TEXTS, {"order": VALUES[1:]}, "each of the texts' values once"),
        ([*TEXTS, {"text": "a", "value": "Up"}], {}, "letter case"),
        ([*TEXTS, {"text": "a", "value": 3}], {}, "not all are distinct numbers"),
    ):
        with pytest.raises(DataError, match=message):
            isv.fit_manifold(llama.model, texts, 1, **options)
    with pytest.raises(InputError, match="There is no value 'in'"):
        manifold.to("in")
    with pytest.raises(InputError, match="degrees must be a list"):
        isv.fit_kernel(llama.model, vectors, llama.concept, 1, degrees=[0])
    with pytest.raises(MismatchError, match="rows that the vectors were fitted on"):
        isv.fit_kernel(llama.model, vectors, replace(llama.concept, train=llama.concept.test, test=()), 1)


def test_a_number_that_is_not_its_own_coordinate_is_refused(llama):
    curve = isv.fit_manifold(llama.model, [{"text": f"Month {n}:", "value": n} for n in (1, 2, 3)], 1, order=[1, 2, 3])
    for steer in (partial(curve.to, 2), partial(curve.path, "1", 2)):
        with pytest.raises(InputError, match="could be a value or a coordinate"):
            steer()
    (item,) = curve.to("2").interventions
    np.testing.assert_allclose(item.tensor, curve.mean + curve.basis @ curve.centroids[1], **CLOSE)
    assert curve.plot().data


def test_a_kernel_goes_to_a_device_once():
    kernel, device = kernel_pca((torch.eye(3), -torch.eye(3)), 2, 2), torch.device("meta")
    assert kernel.to(device) is kernel.to(device)
    assert (kernel.to(device).decoder.device, kernel.decoder.device.type) == (device, "cpu")


def test_a_mask_marks_the_prompt_in_a_longer_pass(llama, manifold):
    tokens, n = torch.tensor([llama.plain.ids("So?", "No")]), len(llama.plain.ids("So?"))
    kernel = partial(isv.fit_kernel, llama.model, llama.vectors, llama.concept, (1, 1), 9, degrees=[2], components=[5])
    for make in (kernel, partial(manifold.to, VALUES[1])):
        masked = llama.model.run_with_hooks(tokens, fwd_hooks=make(positions="last", attention_mask=torch.ones(1, n)))
        with make(positions="last").on(llama.model):
            torch.testing.assert_close(masked[:, :n], llama.model(tokens[:, :n]), **CLOSE)
        assert not torch.allclose(masked[:, :n], llama.model(tokens[:, :n]), **CLOSE)
