"""`format-1/` is a run on the constructed model, as the first release wrote it. Never regenerate it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.run.folder import RunFolder

RUN = Path(__file__).with_name("format-1")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("spoof", "SpoofScores"),
        ("mine", "Mining"),
        ("iti", "ItiSearch"),
        ("localize", "Localization"),
        ("diff/diff", "Diff"),
    ],
)
def test_each_result_opens_with_the_numbers_of_its_table(name, kind):
    table = pd.read_csv(RUN / f"{name}.csv", dtype={"token": "str"}).fillna({"token": ""})
    pd.testing.assert_frame_equal(getattr(isv, kind).load(RUN / name).to_frame()[list(table)], table, check_dtype=False)


def test_the_vectors_scores_and_bundle_still_belong_together():
    vectors, bundle = isv.Vectors.load(RUN / "vectors"), isv.load_bundle(RUN / "bundles" / "iti-rrf-promote")
    assert isv.iti_rrf(vectors, isv.SpoofScores.load(RUN / "spoof"), k=4, alpha=1).offsets.equal(bundle.offsets)


def test_residual_vectors_and_a_bundle_with_every_operator_open():
    found, bundle = isv.LayerSearch.load(RUN / "layers"), isv.load_bundle(RUN / "bundles" / "operators")
    assert found.vectors.readers.mu.allclose(isv.Vectors.load(RUN / "vectors").mu)
    assert [item.operator.name for item in bundle.interventions] == ["add", "ablate", "clamp"]
    assert all(
        item.tensor.equal(found.vectors.mu[item.site]) and item.site.kind == "resid" for item in bundle.interventions
    )


def test_the_model_keeps_its_fingerprint(known):
    with isv.load_bundle(RUN / "bundles" / "iti-rrf-promote").on(isv.load_model(known)) as model:
        assert model("Well?").isfinite().all()


def test_the_folder_opens_and_gives_a_report(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "run")
    assert RunFolder(folder).record()["format"] == 1
    assert "inverted" in isv.write_report(folder).read_text()
