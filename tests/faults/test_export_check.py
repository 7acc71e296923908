"""In half precision, an export with too little or too much steering can stay within the bound on rounding."""

import pytest

import isv_lens as isv
from tests.exporting.conftest import short_generations  # noqa: F401


@pytest.mark.parametrize(("strength", "exported"), [(0.6, 0.0), (1.8, 0.6), (1.8, 1.4)])
def test_an_export_of_another_strength_is_refused_in_bf16(cases, tmp_path, monkeypatch, strength, exported):
    from isv_lens.exporting import procedure

    case, write = cases("llama"), procedure.write_hooks
    model = case.load(dtype="bfloat16")
    bundle = isv.steer(case.vectors, (0, 1), strength) + isv.steer(case.vectors, (2, 3), -strength)
    assert isv.export(model, bundle, tmp_path / "right", "weights").check.conclusive

    def write_scaled(folder, edits, *rest):
        write(folder, [edit._replace(tensor=exported * edit.tensor) for edit in edits], *rest)

    monkeypatch.setattr(procedure, "write_hooks", write_scaled)
    with pytest.raises(isv.IsvLensError, match="does not give the steered"):
        isv.export(model, bundle, tmp_path / "wrong")
