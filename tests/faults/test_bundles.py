import re
from dataclasses import replace
from pathlib import Path

import pytest

import isv_lens as isv
from tests.support import constructed

RUN = Path(__file__).parents[1] / "results" / "format-1"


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


def test_a_bundle_from_format_1_is_saved_again_without_its_paths(tmp_path):
    record, arrays = isv.load_bundle(RUN / "bundles" / "iti-rrf-promote").to_stored()
    (part,) = record["parts"]
    for model in (part["provenance"]["model"], part["settings"]["chosen_on"], part["settings"]["spoof"]["model"]):
        model |= {"name": "/home/ada/secret-project/m", "adapter": "/home/ada/secret-project/lora"}
    again = isv.Bundle.from_stored(record, arrays).save(tmp_path / "new")
    assert not re.search(b"/home|secret-project", again.read_bytes())
    assert isv.load_bundle(again).model.fingerprint == part["settings"]["chosen_on"]["fingerprint"]


def test_a_bundle_is_refused_on_a_changed_copy_of_the_model_that_it_was_chosen_on(case, cases):
    (part,) = isv.steer(case.vectors, (1, 0)).parts
    other = cases("qwen3")
    bundle = isv.Bundle([replace(part, settings={"chosen_on": other.vectors.provenance.model.model_dump()})])
    model = other.load()
    with bundle.on(model):
        pass
    first, second = (next(w for w in block.mlp.parameters() if w.ndim == 2) for block in model.blocks[:2])
    first.data, second.data = second.data, first.data
    with pytest.raises(isv.IsvLensError, match="transfer"), bundle.on(model):
        pass
