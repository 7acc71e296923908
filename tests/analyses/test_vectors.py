import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, NumericalError
from isv_lens.data import examples
from tests.support import tiny
from tests.support.case import mlp_weight


def test_batch_size_and_row_order_change_nothing(case):
    shuffled = isv.load_concept(train=case.concept.train[::-1], validation=case.concept.validation[::-1])
    other = isv.fit_vectors(case.model, shuffled, batch_tokens=40)
    for name in ("mu", "refit_mu", "auc", "refit_auc"):
        torch.testing.assert_close(getattr(other, name), getattr(case.vectors, name), atol=1e-5, rtol=1e-4)


def test_test_rows_change_nothing(case):
    concept = isv.load_concept(train=case.concept.train, validation=case.concept.validation, test=tiny.rows()[90:99])
    other = isv.fit_vectors(case.model, concept)
    assert (other.digest, other.provenance) == (case.vectors.digest, case.vectors.provenance)


def test_choice_reads_the_letter_after_the_options(case):
    shown = examples(case.concept.train, "choice")
    high, low = (case.plain.last([(e.prompt, e.answer) for e in shown if e.positive is side]) for side in (True, False))
    found = isv.fit_vectors(case.model, case.concept, "choice").mu
    torch.testing.assert_close(found.double(), high.mean(0) - low.mean(0), atol=1e-5, rtol=1e-4)


def test_mean_reads_the_whole_answer(case):
    def mean(row, answer):
        return case.plain.run(case.plain.ids(row.prompt, answer))[0][:, len(case.plain.ids(row.prompt)) :].mean(1)

    gaps = [mean(row, row.positive[0]) - mean(row, row.negative[0]) for row in case.concept.train]
    found = isv.fit_vectors(case.model, case.concept, read="mean").mu
    torch.testing.assert_close(found.double(), torch.stack(gaps).mean(0), atol=1e-5, rtol=1e-4)


def test_each_side_is_averaged_over_its_own_number_of_answers(case):
    rows = [
        row | {"positive": [row["positive"], *["Fine.", "Good!"][: i % 3]]} for i, row in enumerate(tiny.rows()[:16])
    ]
    concept = isv.load_concept(train=rows[:8], validation=rows[8:])
    mu, auc = case.plain.vectors(concept.train, concept.validation)
    vectors = isv.fit_vectors(case.model, concept)
    torch.testing.assert_close(vectors.mu.double(), mu, atol=1e-5, rtol=1e-4)
    np.testing.assert_allclose(vectors.auc, auc, atol=1e-6)


def test_labelled_text_is_read_at_its_own_last_token(case):
    rows = [
        {"text": row["positive" if i % 2 else "negative"], "label": i % 2} for i, row in enumerate(tiny.rows()[:16])
    ]
    vectors = isv.fit_vectors(case.model, isv.load_concept(train=rows[:8], validation=rows[8:]))
    z = torch.stack(
        [case.plain.run(case.plain.tokenizer.encode(f"<turn>user\n{r['text']}"))[0][:, -1] for r in rows[:8]]
    )
    torch.testing.assert_close(vectors.mu.double(), z[1::2].mean(0) - z[::2].mean(0), atol=1e-5, rtol=1e-4)


def test_the_seed_changes_the_refits_and_not_the_fit(case):
    other = isv.fit_vectors(case.model, case.concept, seed=1)
    torch.testing.assert_close(other.mu, case.vectors.mu)
    assert not torch.allclose(other.refit_mu, case.vectors.refit_mu)


def test_heads_rank_by_auc_then_d_prime_then_place(case):
    ranked = case.vectors.top(99)
    assert ranked == tuple(sorted(ranked, key=lambda h: (-case.vectors.auc[h], -case.vectors.d_prime[h], h)))
    assert len(ranked) == 16
    assert case.vectors.top(99, 0.6) == tuple(head for head in ranked if case.vectors.auc[head] >= 0.6)


def test_dropout_is_off_while_reading_and_on_again_after(cases):
    case = cases("gpt2")
    model = case.load().train()
    torch.testing.assert_close(isv.fit_vectors(model, case.concept).mu, case.vectors.mu)
    assert all(module.training for module in model.modules())


def test_a_prompt_beyond_the_context_is_refused(case):
    rows = [*tiny.rows()[:7], {"question": "Why so long? " * 99, "positive": "Yes", "negative": "No"}]
    with pytest.raises(DataError, match=r"Why so long.*context of 256"):
        isv.fit_vectors(case.model, isv.load_concept(train=rows, validation=case.concept.validation))


def test_a_value_that_is_not_finite_is_an_error(case):
    model = case.load()
    mlp_weight(model).data.fill_(torch.nan)
    with pytest.raises(NumericalError, match="not finite"):
        isv.fit_vectors(model, case.concept)


@pytest.mark.parametrize("options", [{"setting": "open"}, {"read": "first"}, {"batch_tokens": 0}, {"seed": -1}])
def test_bad_options_are_named(case, options):
    with pytest.raises(InputError, match=next(iter(options))):
        isv.fit_vectors(case.model, case.concept, **options)
