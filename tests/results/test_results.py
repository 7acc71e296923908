import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import isv_lens as isv
from isv_lens.core import storage
from isv_lens.core.errors import InputError, StorageError

HEADS = [(0, 1), (2, 2), (3, 0)]


def test_vectors_are_the_same_after_saving(case, tmp_path):
    loaded = isv.Vectors.load(case.vectors.save(tmp_path / "deep" / "vectors"))
    assert (loaded.digest, loaded.provenance) == (case.vectors.digest, case.vectors.provenance)
    assert torch.equal(loaded.refit_mu, case.vectors.refit_mu)
    pd.testing.assert_frame_equal(loaded.to_frame(), case.vectors.to_frame())


@pytest.mark.parametrize("method", ["fast", "gradient"])
def test_scores_are_the_same_after_saving(case, tmp_path, method):
    scores = case.response().spoof_scores(HEADS, method, stability=True)
    loaded = isv.SpoofScores.load(scores.save(tmp_path / "scores"))
    pd.testing.assert_frame_equal(loaded.to_frame(), scores.to_frame())
    assert (loaded.settings, repr(loaded)) == (scores.settings, repr(scores))
    if method == "fast":
        pd.testing.assert_frame_equal(loaded[0, 1].to_frame(), scores[0, 1].to_frame())
    else:
        assert "small-alpha" in repr(loaded)
        assert "small-alpha" in loaded.plot().layout.title.text
        with pytest.raises(InputError, match="no response curves"):
            loaded[0, 1].to_frame()


def test_frames_and_figures_hold_the_results_numbers(case):
    scores = case.response().spoof_scores(HEADS, "exact")
    frame = scores[0, 1].to_frame().set_index(["layer", "head", "alpha"])
    later = scores[0, 1].downstream[-1]
    assert frame.kappa[(*later, -3.0)] == scores[0, 1].kappa(later, -3)
    assert case.vectors.to_frame().set_index(["layer", "head"]).auc[2, 1] == case.vectors.auc[2, 1]

    heatmap, crosses = scores.plot().data
    assert (heatmap.z[1, 0], heatmap.zmid) == (scores[0, 1].spoof, 0)
    assert (np.isnan(heatmap.z).sum(), list(crosses.x)) == (14, [3])
    np.testing.assert_array_equal(case.vectors.plot().data[0].z.T, case.vectors.auc)
    np.testing.assert_allclose(scores[0, 1].plot().data[-1].y, scores[0, 1].curves.kappa.mean(1))


def test_a_wrong_newer_or_damaged_file_is_named(case, tmp_path, monkeypatch):
    file = case.vectors.save(tmp_path / "vectors")
    with pytest.raises(StorageError, match="holds vectors, not a bundle"):
        isv.load_bundle(file)
    with pytest.raises(StorageError, match="does not exist"):
        isv.load_bundle(tmp_path / "missing")
    content = file.read_bytes()
    for damaged in (content[:-9], content[:-200] + bytes([content[-200] ^ 1]) + content[-199:]):
        file.write_bytes(damaged)
        with pytest.raises(StorageError, match="damaged"):
            isv.Vectors.load(file)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        newer = case.vectors.save(tmp_path / "newer")
    with pytest.raises(StorageError, match="Upgrade"):
        isv.Vectors.load(newer)


def test_saving_replaces_only_a_file_of_the_same_kind(case, tmp_path):
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(StorageError, match="not overwritten"):
        isv.iti(case.vectors, 2, 1).save(tmp_path / "model")
    assert (tmp_path / "model.safetensors").read_bytes() == before
    for alpha in (1, 2):
        isv.iti(case.vectors, 2, alpha).save(tmp_path / "bundle")
    assert torch.equal(isv.load_bundle(tmp_path / "bundle").offsets, isv.iti(case.vectors, 2, 2).offsets)
