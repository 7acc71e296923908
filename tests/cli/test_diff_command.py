from pathlib import Path

import pandas as pd

import isv_lens as isv
from tests.support import constructed, tiny


def test_diff_lists_the_flipped_head_and_keeps_its_folder_from_other_runs(run, on_known, known):
    constructed.save_negated(known, "negated", constructed.INVERTED)
    arguments = ["diff", *on_known, "--other", "negated", "--max-samples", 100]
    done = run(*arguments)
    assert done.code == 0
    assert "Flipped: 1 of the 2 scored heads" in done.out
    folder = Path("runs", f"{known.name}-vs-negated", "signs", "open-ended")
    saved = isv.Diff.load(folder / "diff")
    assert saved.flipped == (constructed.INVERTED,)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "diff.csv"), saved.to_frame(), check_dtype=False)
    assert pd.read_csv(folder / "diff-heads.csv")["flipped"].tolist() == [True, False, False, False]
    assert (folder / "figures" / "diff-heads.html").exists()

    before = (folder / "diff.csv").read_bytes()
    assert "method is" in run(*arguments, "--method", "fast").err
    constructed.save_negated(known, "negated", constructed.REGULAR)
    assert "differs in the weights" in run(*arguments).err
    assert (folder / "diff.csv").read_bytes() == before


def test_diff_takes_the_users_texts_and_refuses_too_few(run, known, case):
    arguments = ["diff", "--model", known, "--other", case.folder, "--texts", "texts.txt", "--out", "out"]
    assert "texts.txt: there is no such file" in run(*arguments).err
    Path("texts.txt").write_text("Far too few.\n")
    refused = run(*arguments)
    assert (refused.code, Path("out").exists()) == (1, False)
    assert "need at least 44 samples" in refused.err
    Path("texts.txt").write_text("\n\n".join(row["question"] for row in tiny.rows()[:8]))
    assert "takes no --transfer" in run(*arguments, "--transfer").err
    assert run(*arguments).code == 0
    assert pd.read_csv("out/diff.csv")[["layer", "other_layer"]].values.tolist() == [[0, 1], [1, 3]]
    assert not Path("out/diff-heads.csv").exists()
