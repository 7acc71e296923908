"""The engine's patching against a plain Hugging Face model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import ModelError, SlowRouteWarning
from isv_lens.core.sites import SITES
from isv_lens.engine import Patcher, routes
from isv_lens.engine.contrasts import Contrast, Noise, Patch, Span
from isv_lens.engine.packing import pack
from isv_lens.engine.patch_passes import Item, PatchPass
from isv_lens.models.adapter import ModelAdapter
from tests.support import plain_patching

ANSWERS = (((20, 21, 22), 1.0), ((20, 23), -1.0))
START, END = (5, 6, 7), (8, 9, 10, 11, 12, 13, 14)  # longer than the sliding window
SPANS = (Span(-len(END), True), Span(-3))
CONTRASTS = [
    # The first two have one corrupted prompt, whose tokens must not be shared.
    Contrast((*START, 30, *END), (*START, 31, *END), ANSWERS, spans=SPANS),
    Contrast((*START, 32, 33, 34, *END), (*START, 31, *END), ANSWERS, spans=SPANS),
    Contrast((*START, *END), (*START, *END), ANSWERS[:1], Noise(1, 3, 2.0, (7,)), SPANS),
]


def expected(case, contrast, patch, share=1.0):
    def embed(x):
        if noise := contrast.noise:
            own = x[noise.start : noise.stop]
            draws = torch.from_numpy(np.random.default_rng(noise.seed).normal(size=own.shape))
            own += noise.scale * own.std(-1, keepdim=True) * draws
        return x

    start, onward = contrast.spans[patch.span]
    where, site = range(start, 9 if onward else start + 1), (patch.site.kind, *patch.site)
    tokens = contrast.clean, contrast.corrupted, contrast.answers
    return plain_patching.metric(case.plain, *tokens, site, where, share, embed)


@pytest.mark.parametrize("kind", SITES)
def test_patches_equal_plain_hugging_face_and_attribution_its_finite_differences(each, kind):
    patcher = Patcher(ModelAdapter(each.model), CONTRASTS, kind)
    patches = [Patch(SITES[kind](2, 3 * (kind == "head")), 0), Patch(SITES[kind](2, 0), 1)]
    plain = [[expected(each, one, patch) for one in CONTRASTS] for patch in patches]
    np.testing.assert_allclose(patcher.patch(patches), plain, atol=2e-5)
    up, down = (np.array([expected(each, one, patches[0], step) for one in CONTRASTS]) for step in (0.005, -0.005))
    np.testing.assert_allclose(patcher.attribute(float)[*patches[0].site, 0], (up - down) / 0.01, rtol=5e-3, atol=2e-4)


few = st.lists(st.integers(5, 7), min_size=1, max_size=5).map(tuple)  # so that prompts often share a prefix


@st.composite
def contrasts(draw):
    clean, corrupted = draw(st.tuples(few, few).filter(lambda both: both[0] != both[1]))
    bare = Contrast(clean, corrupted, ())
    starts = st.integers(-max(1, bare.ending) if bare.shift else -len(clean), -1)
    spans = tuple(Span(draw(starts), onward) for onward in (True, False))
    return Contrast(clean, corrupted, ((draw(few), 1.0), (draw(few), -0.5)), spans=spans)


@settings(max_examples=10)
@given(st.lists(contrasts(), min_size=1, max_size=3), st.integers(0, 3), st.sampled_from([1, 40, 1000]))
def test_any_contrasts_patch_as_on_plain_hugging_face_at_any_budget(cases, drawn, layer, budget):
    case = cases("gpt2")  # whose positions are absolute
    patcher, patches = (
        Patcher(ModelAdapter(case.model), drawn, "head", budget),
        [Patch(isv.Head(layer, i), i) for i in (0, 1)],
    )
    plain = [[expected(case, one, patch) for one in drawn] for patch in patches]
    np.testing.assert_allclose(patcher.patch(patches), plain, atol=2e-5)
    whole = Patcher(ModelAdapter(case.model), drawn, "head")
    np.testing.assert_allclose(patcher.attribute(float), whole.attribute(float), atol=2e-5)


def test_the_plain_route_gives_the_same_and_leaves_the_users_hook(case):
    patches, fast = (
        [Patch(isv.Head(1, 2), 0), Patch(isv.Head(1, 0), 1)],
        Patcher(ModelAdapter(case.model), CONTRASTS, "head"),
    )
    values = fast.metrics(), fast.patch(patches), fast.attribute(float)
    with case.model.hooks(fwd_hooks=[("blocks.0.attn.hook_z", lambda z, hook: z)]):
        with pytest.warns(SlowRouteWarning):
            slow = Patcher(ModelAdapter(case.model), CONTRASTS, "head")
        for found, own in zip((slow.metrics(), slow.patch(patches), slow.attribute(float)), values, strict=True):
            np.testing.assert_allclose(found, own, atol=2e-5)
        assert ModelAdapter(case.model).has_hooks()
    assert not ModelAdapter(case.model).has_hooks()
    assert all(weight.grad is None for weight in case.model.parameters())


def test_branches_shrink_when_memory_runs_out(case, monkeypatch):
    patches, branches = [Patch(isv.Head(1, head), 0) for head in range(4)], PatchPass._branches
    whole = Patcher(ModelAdapter(case.model), CONTRASTS, "head").patch(patches)

    def limited(self, spans):
        if len((found := branches(self, spans)).origin) > limit:
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(PatchPass, "_branches", limited)
    limit = 30
    np.testing.assert_allclose(Patcher(ModelAdapter(case.model), CONTRASTS, "head").patch(patches), whole, atol=2e-5)
    limit = 5
    with pytest.raises(ModelError, match="out of memory on a single text"):
        Patcher(ModelAdapter(case.model), CONTRASTS, "head").patch(patches)


@pytest.mark.bridge
def test_no_pass_mixes_devices_or_reads_a_value_on_the_host(case):
    lm, meta = ModelAdapter(case.load(dtype="bfloat16")), torch.device("meta")
    route = routes.PackedRoute(lm)
    route._copy.model.to(meta)
    items = [Item(i, one, *text) for i, one in enumerate(CONTRASTS) for text in one.texts().items()]
    (batch,) = pack([i.text for i in items], range(len(items)), True, 99, meta, [i.marks for i in items])
    one = PatchPass(route, items, batch)
    results = [one.metrics(), one.attribute(lm.shape)]
    results += [one.patch(head.point, [Patch(head, 0)], 99) for head in (isv.Head(0, 1), isv.Head(2, 1))]
    assert [(result.device, result.dtype) for result in results] == [(meta, torch.float32)] * 4
