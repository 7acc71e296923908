import pytest

import isv_lens as isv
from tests.support import constructed


@pytest.mark.parametrize("operator", ["ablate", "clamp"])
def test_generate_takes_a_bundle_that_does_not_scale(run, known, operator):
    model = isv.load_model(known)
    vectors = isv.fit_vectors(model, isv.load_concept(constructed.rows()))
    bundle = isv.ablate(vectors, vectors.top(1)) if operator == "ablate" else isv.clamp(vectors, vectors.top(1), -9)
    arguments = ("generate", "--bundle", bundle.save("bundle"), "--model", known, "--max-new-tokens", 3, "Well?")
    done = run(*arguments)
    assert done.code == 0, done.err
    assert f"  steered: {isv.generate(model, 'Well?', bundle, max_new_tokens=3)[0]}\n" in done.out
    assert "can be scaled" in run(*arguments, "--scale", 2).err
