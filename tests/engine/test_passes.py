"""The general pass, against plain Hugging Face and finite differences."""

from contextlib import ExitStack

import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import ModelError, SlowRouteWarning
from isv_lens.core.sites import Point
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.measurements import Targets
from isv_lens.engine.packing import pack
from isv_lens.engine.routes import PaddedRoute
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from tests.engine.test_runner import OTHERS
from tests.support import tiny

TEXTS = [Text(tuple(range(5, 20)), (7, 8, 9)), Text(tuple(range(5, 20)), (30,)), Text((5, 6, 40, 41), (42, 43))]
APART = [[i] * len(text.tokens) for i, text in enumerate(TEXTS)]


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def mean_log_prob(logits, text):
    rows = logits.double().log_softmax(-1)[len(text.prompt) - 1 : -1]
    return float(rows[range(len(rows)), text.answer].mean())


@pytest.mark.parametrize("kind", ["head", "mlp", "resid"])
def test_each_answers_slope_is_its_finite_difference(case, kind):
    lm, size = ModelAdapter(case.model), 0.01
    vectors = random(*lm.grid(kind).size) * 0.3
    runner, points = BatchRunner(lm, TEXTS, 30, marks=APART), [Point(layer, kind) for layer in (1, 2, 3)]

    def work(step):
        answers = Targets.answers(step.batch)
        output = step.run(logits_at=answers.at, metric=lambda out: answers.log_prob(out.logits).sum(1), wrt=points)
        return step.slopes(output, vectors[None])

    runner.use([kind])
    slopes = runner.gather(1, work)[0]
    assert not slopes[:, 0].any()

    def value(text, layer, head, alpha):
        offset, ids = alpha * vectors[layer, head], list(text.tokens)
        if kind == "head":
            return mean_log_prob(case.plain.run(ids, {(layer, head): offset})[1], text)
        return mean_log_prob(case.plain.wide(ids, kind, {layer: lambda x: x + offset})[2], text)

    for layer, head in [(1, vectors.shape[1] - 1), (3, 0)]:
        expected = [(value(t, layer, head, size) - value(t, layer, head, -size)) / (2 * size) for t in TEXTS]
        assert slopes[:, layer, head].tolist() == pytest.approx(expected, rel=0.01, abs=3e-4)


def plain_input(plain, ids, kind, head, offset):
    """The stream that a reader in layer 1 gets, and the logits when `offset` is added for that reader alone."""
    model, seen = plain.model, []
    block = model.transformer.h[1] if hasattr(model, "transformer") else model.get_decoder().layers[1]
    names = ["ln_2", "pre_feedforward_layernorm"] if kind == "mlp_in" else ["ln_1", "input_layernorm"]
    if hasattr(block, "input_layernorm"):
        names.append("post_attention_layernorm")
    norm = next((getattr(block, name) for name in names if hasattr(block, name)), None)

    def project(module, args, output):
        moved = seen[0] + offset
        moved = module.forward(norm.forward(moved) if norm else moved)
        width = block.attn.head_dim if fused else block.self_attn.head_dim
        first = head * width + fused * "qkv".index(kind) * model.config.hidden_size
        output[..., first : first + width] = moved[..., first : first + width]

    with ExitStack() as stack:
        if kind == "mlp_in":
            hook = (norm or block.mlp).register_forward_pre_hook(lambda _, a: seen.append(a[0]) or a[0] + offset)
        else:
            fused = hasattr(block, "attn")
            stack.enter_context(block.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
            hook = (block.attn.c_attn if fused else getattr(block.self_attn, f"{kind}_proj")).register_forward_hook(
                project
            )
        stack.enter_context(hook)
        logits = plain.run(list(ids))[1]
    return seen[0][0], logits


@pytest.mark.parametrize("kind", ["q", "k", "v", "mlp_in"])
@pytest.mark.parametrize("name", ["qwen2", "gemma3", "olmo3", "gpt2"])
def test_a_readers_input_is_edited_read_and_differentiated_alone(cases, name, kind):
    case, point, head = cases(name), Point(1, kind), int(kind != "mlp_in")
    lm, offset = ModelAdapter(case.model), random(32)
    runner = BatchRunner(lm, TEXTS, marks=APART)
    if name == "gpt2" and lm.hugging_face and kind != "mlp_in":
        with pytest.warns(SlowRouteWarning, match="fused"):
            runner.use([kind])
    else:
        runner.use([kind])

    def edit(x):
        return x + offset * (torch.arange(x.shape[2]) == head)[:, None]

    def work(step):
        last = step.batch.index([path[-1] for path in step.batch.paths])
        edited = step.run({point: edit}, {point: step.pick(last)}, logits_at=last)
        free = step.run(logits_at=last, metric=lambda output: output.logits[:, :, 9].sum(1), wrt=[point])
        slopes = step.slopes(free, offset.expand(1, 4, edited.reads[point].shape[2], -1))
        return torch.cat([edited.reads[point][:, :, head], edited.logits, slopes[:, :, 1, head, None]], dim=-1)

    (rows,) = pack(TEXTS, range(3), False, 99, lm.device)
    for values in (runner.gather(1, work)[0], work(Pass(PaddedRoute(lm), rows))[0].detach()):
        for text, value in zip(TEXTS, values, strict=True):
            stream, logits = plain_input(case.plain, text.tokens, kind, head, offset)
            torch.testing.assert_close(value[:-1], torch.cat([stream[-1] + offset, logits[-1]]), atol=1e-4, rtol=1e-4)
            up, down = (plain_input(case.plain, text.tokens, kind, head, a * offset)[1][-1, 9] for a in (2e-3, -2e-3))
            assert float(value[-1]) == pytest.approx(float(up - down) / 4e-3, rel=0.02, abs=2e-3)
    assert not lm.model.cfg.use_split_qkv_input
    assert not lm.model.cfg.use_hook_mlp_in
    assert not lm.has_hooks()


def test_an_edit_that_the_pass_never_reaches_is_refused(case):
    runner = BatchRunner(ModelAdapter(case.model), TEXTS)
    with pytest.raises(ModelError, match=r"never reaches blocks\.0\.attn\.hook_z"):
        runner.gather(2, lambda step: step.run({Point(0): torch.neg}, {Point(3): torch.neg}))


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore::isv_lens.core.errors.SlowRouteWarning")
@pytest.mark.parametrize("name", OTHERS)
def test_a_layers_readers_share_out_the_gradient_or_are_refused(name, tmp_path):
    lm = ModelAdapter(isv.load_model(tiny.save(tiny.random_model(OTHERS[name]()), tmp_path)))
    runner, readers = BatchRunner(lm, TEXTS[:1]), [Point(1, kind) for kind in ("q", "k", "v", "mlp_in")]
    before, after = Point(0, "resid"), Point(1, "resid")

    def gradients(points):
        def work(step):
            output = step.run(logits_at=step.batch.index([-1]), metric=lambda out: out.logits[0, :, 9], wrt=points)
            return sum(gradient.sum(2) for gradient in next(output.gradients).values())[None]

        runner.use(point.kind for point in points)
        return runner.gather(0, work)

    if name in ("gpt-neo", "opt"):
        with pytest.raises(ModelError, match="no separate inputs"):
            gradients(readers)
    else:
        torch.testing.assert_close(gradients([*readers, after]), gradients([before]), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("budget", [5, 99])
def test_a_runner_starts_from_anothers_residuals_in_a_layout_of_its_own(case, budget, monkeypatch):
    lm, head = ModelAdapter(case.model), isv.Head(2, 1)
    steering = [case.vectors.intervention(head, 3)]
    start = BatchRunner(lm, [Text((5, 6, 7)), *TEXTS[::-1]]).residuals(2)
    runner = BatchRunner(lm, TEXTS, budget, marks=APART, start=start)
    monkeypatch.setattr(type(runner.route), "advance", None)
    log_probs = runner.predict([steering]).log_prob[0]
    for text, log_prob in zip(TEXTS, log_probs, strict=True):
        logits = case.plain.run(list(text.tokens), case.offsets([head], 3))[1]
        assert log_prob == pytest.approx(mean_log_prob(logits, text), rel=1e-4)


def test_an_objective_that_reads_only_earlier_layers_has_no_slope(case):
    def work(step):
        reads = dict.fromkeys([Point(1), Point(3)], torch.sum)
        output = step.run(reads=reads, metric=lambda out: out.reads.values(), wrt=[Point(2)])
        return [bool(gradients[Point(2)].any()) for gradients in output.gradients]

    assert list(BatchRunner(ModelAdapter(case.model), TEXTS[:1]).each(1, work)) == [([0], [False, True])]


def test_an_objective_is_differentiated_without_the_others(case):
    point, reached = Point(1), []

    def metric(output):
        output.logits.register_hook(reached.append)
        return [output.reads[Point(2)].sum(), output.logits.sum()]

    def work(step):
        output = step.run(reads={Point(2): torch.neg}, logits_at=step.batch.index([-1]), metric=metric, wrt=[point])
        return [len(reached) for _ in output.gradients]

    assert list(BatchRunner(ModelAdapter(case.model), TEXTS[:1]).each(1, work)) == [([0], [0, 1])]


@pytest.mark.parametrize("kind", ["head", "mlp", "resid"])
@pytest.mark.parametrize("layer", [1, 2, 3])
def test_a_pass_that_is_advanced_keeps_its_edits(case, kind, layer):
    edits, reads = {Point(1, kind): torch.neg}, {Point(3): torch.clone}

    def work(step):
        ahead = step.advanced(layer, edits)
        assert ahead.first_layer >= layer - 1
        torch.testing.assert_close(ahead.run(ahead.remaining(edits), reads).reads, step.run(edits, reads).reads)

    assert list(BatchRunner(ModelAdapter(case.model), TEXTS).each(0, work))
