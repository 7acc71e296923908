import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Intervention, Role, apply_edits, stack_edits
from isv_lens.core.sites import Point, Shape


@pytest.mark.parametrize(("kind", "sites"), [("head", [(1, 2), (2, 0)]), ("mlp", [1, 2]), ("resid", [1, 2])])
def test_ablation_leaves_nothing_along_the_direction_and_a_clamp_its_value(case, kind, sites, tmp_path):
    vectors, tokens = isv.fit_vectors(case.model, case.concept, site=kind), isv.tokenize(case.model, "Is it so?")
    probe = isv.record_inner_products(vectors, sites, every_token=True)
    case.model.run_with_hooks(tokens, fwd_hooks=probe)
    assert probe.values.abs().mean() > 1e-2
    for bundle, value in ((isv.ablate(vectors, sites), 0.0), (isv.clamp(vectors, sites, -2.5), -2.5)):
        case.model.run_with_hooks(tokens, fwd_hooks=isv.load_bundle(bundle.save(tmp_path / "saved")) + probe)
        torch.testing.assert_close(probe.values, torch.full_like(probe.values, value), atol=1e-4, rtol=0)
        with pytest.raises(InputError, match="Only additive"):
            2 * bundle
        with pytest.raises(InputError, match="only adds"):
            _ = bundle.offsets


def test_one_direction_can_leave_every_layer(case):
    vectors = isv.fit_vectors(case.model, case.concept, site="resid")
    with isv.ablate(vectors, 2, every_layer=True).on(case.model):
        _, cache = case.model.run_with_cache(isv.tokenize(case.model, "Is it so?"))
    assert max((cache[f"blocks.{layer}.hook_resid_post"] @ vectors.mu[2, 0]).abs().max() for layer in range(4)) < 1e-4
    with pytest.raises(InputError, match="share no space"):
        isv.ablate(case.vectors, (1, 1), every_layer=True)


class Bend(isv.Operator):
    name = "bend"

    def apply(self, z, vector, strength):
        return z.tanh() + strength * vector


OPERATORS = st.sampled_from(["add", "ablate", "clamp", "bend"])
EDITS = st.tuples(st.integers(0, 1), OPERATORS, st.sampled_from(["all", "last"]))


@given(st.lists(st.lists(EDITS, max_size=6), min_size=1, max_size=3))
def test_stacked_edits_equal_one_edit_after_another(recipes):
    torch.manual_seed(0)
    z, roles = torch.randn(len(recipes), 2, 2, 5), torch.tensor([[Role.PROMPT, Role.LAST]])
    steerings = [
        [Intervention(isv.Head(0, head), torch.randn(5), 0.7, where, operator) for head, operator, where in recipe]
        for recipe in recipes
    ]
    expected, unstacked = z.clone(), z.clone()
    for row, steering in enumerate(steerings):
        for item in steering:
            at = row, slice(item.positions == "last", None), item.site.head
            unstacked[at] = item.operator.apply(unstacked[at], item.tensor, item.coefficient)
            for x in expected[at]:
                if item.operator.name == "bend":
                    x.tanh_()
                target = {"ablate": 0.0, "clamp": 0.7}.get(item.operator.name)
                x += item.tensor * (0.7 if target is None else (target - x @ item.tensor) / item.tensor.square().sum())
    stacked = apply_edits(z, stack_edits(steerings, Shape(1, 2, 5)).get(Point(0), {}), roles)
    torch.testing.assert_close(stacked, expected)
    torch.testing.assert_close(unstacked, expected)
