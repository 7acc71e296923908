"""The trainer and the statistics, on activations whose features are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from isv_lens.analyses.features import basis, statistics, step, training
from isv_lens.analyses.features.checkpoints import Checkpoint
from isv_lens.analyses.features.dictionary import Dictionary
from isv_lens.analyses.features.training import Schedule
from isv_lens.core.cache import Cache, digest
from tests.support.sparse import World

SHORT = Schedule(tokens=3500, passes=2, buffer=1500, batch=250, k=3, learning_rate=0.02, seed=0)


@given(st.integers(1, 40), st.integers(1, 30), st.integers(1, 30), st.floats(-3, 3), st.booleans())
def test_the_sampled_top_k_is_the_exact_one(tokens, size, k, shift, misleading):
    scores = torch.randn(tokens, size, generator=torch.Generator().manual_seed(tokens)) + shift
    scores[::16] += 5 * misleading  # the sampled tokens
    top = scores.flatten().topk(min(k * tokens, scores.numel()))
    assert step.batch_top_k(scores, k).tolist() == sorted(top.indices[top.values > 0].tolist())


@pytest.mark.parametrize(("widths", "n_inputs"), [((7,), 0), ((7, 5), 0), ((7,), 4)])
@pytest.mark.parametrize("dead", [[], [1, 5, 6, 8, 19]])
def test_the_gradients_are_autograds_on_the_dense_loss(widths, n_inputs, dead):
    torch.manual_seed(0)
    rows, k = 3 * torch.randn(50, n_inputs + sum(widths)) + 1, 3
    dictionary = Dictionary.start(rows, widths, 20, k, 0)
    for weight in dictionary.weights:
        weight += 0.2 * torch.randn_like(weight)
    found = step.gradients(dictionary, rows, k, torch.tensor(dead, dtype=torch.long))

    encoder, bias, decoder, offset = weights = [weight.clone().requires_grad_() for weight in dictionary.weights]
    standard = (rows - dictionary.centre) / dictionary.scale
    x, y = (standard[:, :n_inputs] if n_inputs else standard), standard[:, n_inputs:]
    codes = (x @ encoder.T + bias).relu()
    scores = codes * sum(part.norm(dim=1) for part in decoder.split(widths, 1))
    smallest = scores.flatten().topk(k * len(rows)).values[-1]
    error = (codes * (scores >= smallest)) @ decoder + offset - y
    loss = error.square().sum(1).mean()
    if dead:
        spare = codes[:, dead] * (scores[:, dead] >= scores[:, dead].topk(k).values[:, -1:])
        loss += (spare @ decoder[dead] + error.detach()).square().sum(1).mean() / 32
    torch.testing.assert_close(found.gradients, list(torch.autograd.grad(loss, weights)))
    torch.testing.assert_close(found.smallest, smallest.detach())


def test_the_trainer_steps_as_torchs_adam():
    rows = torch.cat(World().draw(200, 0), 1)
    start = Dictionary.start(rows, (32, 32), 40, 3, 0)
    trainer, plain = training.Trainer(start.to("cpu"), 3, 1000), start.to("cpu")
    optimiser = torch.optim.Adam(plain.weights, 0.01)
    for _ in range(4):
        trainer.step(rows, 0.01)
        for weight, gradient in zip(plain.weights, step.gradients(plain, rows, 3, torch.arange(0))[0], strict=True):
            weight.grad = gradient
        optimiser.step()
    torch.testing.assert_close(trainer.dictionary.weights, plain.weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("world", [World(seed=1), World(other_width=48, seed=2)], ids=["aligned", "wider"])
def test_the_crosscoder_finds_the_exclusive_features_and_invents_none(world):
    found = world.score(world.train(Schedule(30_000, 4, 65_536, 256, 4, 0.02, 0), 128), n=3000)
    assert found["recovered"] >= 0.9
    assert found["false"] < 0.05


def test_each_token_is_trained_on_once_a_pass_from_a_buffer_that_stays_small(monkeypatch):
    seen, held = [], []
    monkeypatch.setattr(training.Trainer, "step", lambda self, rows, rate: seen.append(rows[:, 0]))
    run = training.Training(replace(SHORT, tokens=3000), Checkpoint(Cache()), torch.device("cpu"), False)

    def chunks(first):
        for numbers in torch.arange(5000.0).split(700):
            held.append(len(run.buffer))
            yield numbers[:, None].expand(-1, 2)

    run.run(chunks, lambda rows: Dictionary.start(rows, (2,), 4, 3, 0))
    assert torch.cat(seen).sort().values.tolist() == np.repeat(range(3000), 2).tolist()
    assert seen[0].max() - seen[0].min() > 1000
    assert (max(held), len(held)) == (1500, 5)


@pytest.mark.parametrize("on_disk", [False, True])
def test_training_that_is_interrupted_again_and_again_ends_with_the_same_weights(on_disk, tmp_path, monkeypatch):
    world, saves = World(), []
    expected = world.train(SHORT, 80)
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)

    class Fragile(Checkpoint):
        def save(self, record, arrays):
            super().save(record, arrays)
            saves.append(record)
            if len(saves) % 2:
                raise KeyboardInterrupt

    checkpoint, found = Fragile(Cache().within(run=1), tmp_path if on_disk else None), None
    while found is None:
        try:
            found = world.train(SHORT, 80, checkpoint)
        except KeyboardInterrupt:
            assert len(saves) < 40
    assert len(saves) > 20
    assert digest(found) == digest(expected) == digest(world.train(SHORT, 80, checkpoint, lambda first: 1 / 0))
    assert "buffer" not in checkpoint.load()[1]
    if on_disk:
        (file,) = tmp_path.iterdir()
        file.write_bytes(file.read_bytes()[:-1] + b"?")
        with pytest.warns(UserWarning, match="is damaged"):
            assert checkpoint.load() is None


def planted(world, decoders, codes_of):
    """A crosscoder that is given the true codes."""
    activations = world.draw(4000, 0)
    true = (activations[0] - 1) @ torch.linalg.pinv(world.directions[0])
    true += ((activations[1] + 2) / 1.5) @ torch.linalg.pinv(world.directions[1]) * torch.tensor(world.kinds == "other")
    codes = codes_of(true * (true > 0.2))
    rebuilt = [codes @ decoders[0] + 1, codes @ decoders[1] - 2]
    joint = basis.Basis(decoders, lambda _: basis.Parts([codes, codes], rebuilt))
    return statistics.measure(joint, activations, statistics.share_coordinates(activations)), activations, codes


@pytest.mark.parametrize("other_width", [None, 80])
def test_a_shared_feature_that_only_looks_exclusive_fails_its_test(other_width):
    world = World(64, 40, 2, other_width=other_width, noise=0.001)
    first, second = (torch.cat([d, d[1:2]]) for d in (world.directions[0], 1.5 * world.directions[1]))
    first[0] = 0  # shrinkage: the first model has this one, and it is left in the error
    first[1] = second[-1] = 0  # and this one is split into a copy for each model
    table = planted(world, [first, second], lambda codes: torch.cat([codes, codes[:, 1:2]], 1))[0].table
    assert table["kind"].tolist() == ["unclear"] * 2 + world.kinds[2:].tolist() + ["unclear"]
    assert table["delta"][[0, 1, 44]].tolist() == [0, 0, 1]
    nus = table.loc[[0, 1, 44], ["nu_error", "nu_reconstruction"]]
    np.testing.assert_allclose(nus, [[1, 0], [0, 1], [0, 1]], atol=0.2)


def test_the_shares_and_the_fit_are_those_of_their_definitions(monkeypatch):
    world = World(64, 10, 2)
    decoders = [world.directions[0], 1.5 * world.directions[1]]
    found, (first, second), codes = planted(world, decoders, lambda codes: codes)
    parts = [torch.outer(f, d) for f, d in zip(codes.T, decoders[1] - decoders[0], strict=True)]
    left = torch.stack([(second - first - part).var(0).sum() for part in parts])
    np.testing.assert_allclose(found.table["share"], 1 - left / (second - first).var(0).sum(), atol=1e-4)
    error = (first - 1 - codes @ decoders[0]).square().sum()
    assert found.variance_explained[0] == pytest.approx(
        float(1 - error / (first - first.mean(0)).square().sum()), abs=1e-4
    )
    np.testing.assert_allclose(found.table["frequency"], (codes > 0).float().mean(0), atol=1e-6)
    torch.testing.assert_close(F.normalize(found.directions[0]), world.directions[0])

    joint = basis.joint(world.train(SHORT, 20))
    whole = statistics.measure(joint, [first, second], True).table
    monkeypatch.setattr(statistics, "_CELLS", 20 * 700)
    sliced = statistics.measure(joint, [first, second], True).table
    np.testing.assert_allclose(sliced.select_dtypes("number"), whole.select_dtypes("number"), atol=1e-4)
