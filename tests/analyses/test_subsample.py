from itertools import product

import numpy as np
import pytest

import isv_lens as isv
from isv_lens.core.errors import InputError
from tests.support import tiny
from tests.support.case import MIN_AUC

QUESTIONS = [
    f"{first['question']} {second['question']}" for first, second in product(tiny.rows()[:8], tiny.rows()[8:13])
]


@pytest.fixture(scope="module")
def llama(cases):
    return cases("llama")


def response(case, questions=QUESTIONS, **options):
    return isv.RepresentationResponse(case.model, case.vectors, questions, MIN_AUC, **options)


def test_signs_equal_the_exact_ones_and_flip_the_same_heads(llama, tmp_path):
    heads = llama.vectors.top(6)
    exact, signs = (response(llama).spoof_scores(heads, method, extras=False) for method in ("exact", "sign"))
    defined = [head for head in heads if exact[head].downstream]
    assert min(signs[head].n_steered for head in defined) < len(QUESTIONS)
    for head in defined:
        assert np.sign(signs[head].spoof) == np.sign(exact[head].spoof)
        assert signs[head].ci_low < exact[head].spoof < signs[head].ci_high
    assert isv.iti_rrf(llama.vectors, signs, 6, 1).offsets.equal(isv.iti_rrf(llama.vectors, exact, 6, 1).offsets)

    stored = isv.SpoofScores.load(signs.save(tmp_path / "signs"))
    assert stored.to_frame().equals(signs.to_frame())
    for shown in (repr(stored), stored[defined[0]].summary, str(stored.tables()[0]), stored.plot().layout.title.text):
        assert "rough" in shown
    with pytest.raises(InputError, match="sign method"):
        stored[defined[0]].gamma(stored[defined[0]].downstream[0])
