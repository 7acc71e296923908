import gc
import weakref

import pytest
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.engine import BatchRunner, checking, model_copy
from isv_lens.engine.model_copy import _onednn_linear
from isv_lens.engine.routes import PaddedRoute
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.bridge import unwrapped
from isv_lens.models.chat import Text
from tests.support import tiny
from tests.support.case import mlp_weight


@pytest.mark.parametrize("rows", [1, 4, 64, 65])
@pytest.mark.parametrize("biased", [False, True])
def test_the_faster_product_is_the_linear_layer_with_and_without_a_gradient(rows, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(2, rows, 192, requires_grad=True), torch.randn(160, 192)
    bias = torch.randn(160) if biased else None
    found, expected = _onednn_linear(weight, bias, x), torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(_onednn_linear(weight, bias, x.detach()), expected, atol=1e-3, rtol=1e-4)
    slopes = (torch.autograd.grad(y.square().mean(), x)[0] for y in (found, expected))
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=1e-3)


def read(model, plain=False):
    runner = BatchRunner(ModelAdapter(model), [Text(tuple(range(5, 30)))])
    if plain:
        runner._take(PaddedRoute(runner.lm))
    return runner.read(Readout((isv.Head(3, 0),)))


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(1) or original(*args, **options))
    return calls


@pytest.mark.bridge
def test_the_copy_is_built_and_checked_once_for_each_state_of_the_model(cases, monkeypatch):
    model = cases("llama").load()
    builds, checks = count_calls(monkeypatch, model_copy, "share_weights"), count_calls(monkeypatch, checking, "_trial")
    before = read(model)
    isv.generate(model, "Hm?", max_new_tokens=2)
    assert torch.equal(read(model), before)
    assert (len(builds), len(checks)) == (1, 2)

    attention = unwrapped(model.blocks[1].attn)
    edits = [
        lambda: mlp_weight(model).data.mul_(2),
        lambda: setattr(attention, "scaling", 2 * attention.scaling),
        lambda: setattr(model.original_model.config, "num_hidden_layers", 4 + 1),
    ]
    for n, edit in enumerate(edits, 2):
        edit()
        torch.testing.assert_close(read(model), read(model, plain=True), atol=1e-4, rtol=1e-4)
        assert len(builds) == n
    assert not torch.allclose(read(model), before)


@pytest.mark.bridge
def test_the_copy_keeps_neither_a_dropped_model_nor_its_old_weights_alive(cases):
    model = cases("llama").load()
    read(model)
    storage = torch.multiprocessing.reductions.StorageWeakRef(mlp_weight(model).untyped_storage())
    model.to(torch.bfloat16)
    gc.collect()
    assert storage.expired()
    read(model)
    dropped = weakref.ref(model), weakref.ref(model.original_model)
    del model
    gc.collect()
    assert [reference() for reference in dropped] == [None, None]


def test_a_model_first_run_in_inference_mode_can_still_be_differentiated(case):
    model = case.load()
    response = case.response(model)
    with torch.inference_mode():
        response.spoof_scores((1, 1), "exact")
    scores = [case.response(each).spoof_scores((1, 1), "gradient")[1, 1].spoof for each in (model, case.model)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.bridge
@pytest.mark.filterwarnings("error::isv_lens.core.errors.SlowRouteWarning")
def test_a_scaled_mlp_output_is_read_and_steered_on_the_short_cut(tmp_path):
    config = hf.GraniteConfig(**tiny.SIZES, residual_multiplier=0.3)
    lm = ModelAdapter(isv.load_model(tiny.save(tiny.random_model(config), tmp_path)))
    tokens, offset = tuple(range(5, 20)), torch.linspace(-1, 1, config.hidden_size)
    sites = isv.Mlp(1), isv.Mlp(3)
    values = BatchRunner(lm, [Text(tokens)]).read(Readout(sites), [[Intervention(sites[0], offset, 1.0)]])
    with lm.model.hooks(fwd_hooks=[(sites[0].point.name, lambda z, hook: z + offset)]):
        _, cache = lm.model.run_with_cache(torch.tensor([tokens]))
    torch.testing.assert_close(values[0, 0], torch.stack([cache[site.point.name][0, -1] for site in sites]))
