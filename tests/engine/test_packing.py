from types import SimpleNamespace

import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from isv_lens.core.interventions import Role
from isv_lens.engine.packing import pack
from isv_lens.engine.tree_attention import tree_attention
from isv_lens.models.chat import Text

CPU = torch.device("cpu")
tokens = st.lists(st.integers(0, 1), max_size=40).map(tuple)
corpora = st.lists(st.builds(Text, tokens.filter(bool), tokens), min_size=1, max_size=12)


@given(corpora, st.booleans(), st.integers(1, 300))
def test_every_text_is_laid_out_once_whole_and_within_the_budget(texts, tree, budget):
    batches = pack(texts, range(len(texts)), tree, budget, CPU)
    assert sorted(i for batch in batches for i in batch.texts) == list(range(len(texts)))
    for batch in batches:
        assert len(batch.tokens) <= budget or len(set(map(tuple, batch.paths))) == 1
        for i, path in zip(batch.texts, batch.paths, strict=True):
            prompt, answer = texts[i]
            assert batch.tokens[path].tolist() == [*prompt, *answer]
            assert batch.positions[path].tolist() == list(range(len(path)))
            assert batch.roles[path].tolist() == [Role.PROMPT] * (len(prompt) - 1) + [Role.LAST] + [
                Role.GENERATED
            ] * len(answer)


def test_a_question_is_shared_by_its_answers_and_the_template_by_all():
    texts = [Text((1, 2, 3), (7,)), Text((1, 2, 4), (7,)), Text((1, 2, 3), (8,))]
    (batch,) = pack(texts, range(3), True, 99, CPU)
    assert batch.tokens.tolist() == [1, 2, 3, 7, 8, 4, 7]


LONG = [Text((0,) * 9 + (1,) * 200, (0, 1)), Text((0,) * 150)]  # their blocks are taken one by one


@example(LONG, False, None)
@example(LONG, False, 150)
@given(corpora, st.booleans(), st.none() | st.integers(1, 50))
def test_tree_attention_equals_attention_on_each_text_alone(texts, apart, window):
    marks = [[i * apart] * len(text.tokens) for i, text in enumerate(texts)]
    (batch,) = pack(texts, range(len(texts)), True, 9999, CPU, marks)
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, len(batch.tokens), 4) for heads in (4, 2, 2))
    found, _ = tree_attention(SimpleNamespace(), q, k, v, None, tree=batch, sliding_window=window)
    for path in batch.paths:
        gap = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (gap >= 0) & (gap < (window or 999))
        expected = F.scaled_dot_product_attention(q[:, :, path], k[:, :, path], v[:, :, path], mask, enable_gqa=True)
        torch.testing.assert_close(found[:, path], expected.transpose(1, 2))
