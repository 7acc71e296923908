import pytest
import torch
import torch.nn.functional as F

import isv_lens as isv
from isv_lens.engine import budget
from isv_lens.engine.guards import running
from isv_lens.engine.steppers import CachedStepper
from isv_lens.models.adapter import ModelAdapter
from tests.support.pretend_devices import pretend_devices

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_a_pass_has_neither_tf32_nor_cudnns_attention_and_gives_both_back(tf32):
    def switches():
        return torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cuda.cudnn_sdp_enabled()

    before = switches()
    with running():
        assert switches() == (False, False)
    assert switches() == before
    assert torch.get_float32_matmul_precision() == "high"


@needs_gpu
def test_products_are_exact_under_a_callers_tf32(tf32):
    x = torch.randn(512, 512, device="cuda")
    with running():
        assert (x @ x - x.double() @ x.double()).norm() < 1e-5 * (x @ x).norm()


@needs_gpu
@pytest.mark.parametrize("n_keys", [64, 192])
def test_masked_attention_has_a_finite_gradient_where_all_scores_are_very_low(n_keys):
    q, k, v = torch.randn(3, 1, 2, n_keys, 64, device="cuda", dtype=torch.bfloat16).unbind()
    q[..., 0], k[..., 0] = 10, -100
    q, mask = q.clone().requires_grad_(), torch.zeros(1, 1, n_keys, n_keys).to(q)
    with running(), torch.enable_grad():
        (gradient,) = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, mask).square().sum(), q)
    assert gradient.isfinite().all()


def test_budgets_follow_the_free_memory_in_steps(llama, monkeypatch):
    def budgets(lm, free):
        monkeypatch.setattr(budget, "free_memory", lambda device: free)
        return budget.token_budget(lm, None), budget.token_budget(lm, None, True), budget.cache_budget(lm, None)

    with pretend_devices(1):
        lm = ModelAdapter(llama.load(device="cuda"))
        assert budgets(lm, 10e6) == budgets(lm, 11e6)
        assert budgets(lm, 20e6) == pytest.approx([2 * tokens for tokens in budgets(lm, 10e6)], abs=1)
        assert budgets(lm, 0)[:2] == (1, 1)


@pytest.mark.bridge
@pytest.mark.parametrize(("name", "limit"), [("gpt-oss", {"batch_tokens": 100}), ("qwen3.5", {})])
def test_a_generating_batch_is_limited_by_its_prompts_and_its_recurrent_state(cases, monkeypatch, name, limit):
    case, sizes, start = cases(name), [], CachedStepper.start
    expected = isv.generate(case.model, case.questions, max_new_tokens=2)
    monkeypatch.setattr(CachedStepper, "start", lambda *args: sizes.append(len(args[1])) or start(*args))
    monkeypatch.setattr(budget, "_STATE_VECTORS", 3_000_000)
    assert isv.generate(case.model, case.questions, max_new_tokens=2, **limit) == expected
    assert sum(sizes) == 8 > 3 >= max(sizes)
