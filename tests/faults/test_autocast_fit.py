import pytest
import torch

import isv_lens as isv


@pytest.mark.parametrize("options", [{}, {"read": "mean"}, {"site": "resid", "direction": "pca"}])
def test_autocast_does_not_change_the_vectors(case, options):
    with torch.autocast("cpu", torch.bfloat16):
        inside = isv.fit_vectors(case.model, case.concept, **options)
    outside = isv.fit_vectors(case.model, case.concept, **options)
    for name in ("mu", "projections", "refit_mu", "refit_auc"):
        assert getattr(inside, name).equal(getattr(outside, name))


def test_an_export_under_autocast_passes_its_check(case, tmp_path):
    with torch.autocast("cpu"):
        done = isv.export(case.model, isv.steer(case.vectors, (1, 2), 3), tmp_path / "out")
    assert done.check.error < 1e-4
