import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import typer

import isv_lens as isv
from isv_lens import cli
from isv_lens.analyses.analysis import ANALYSES
from isv_lens.analyses.diff import compute as diffing
from isv_lens.analyses.spoof.score import Sample
from isv_lens.core import storage
from isv_lens.core.errors import InputError, StorageError
from isv_lens.scoring.evaluator import _Measurer
from tests.results.test_format_1 import RUN
from tests.support import constructed
from tests.support.toy_analysis import Entropies

CALLS = {
    "spoof": {"max_questions": 8},
    "mine": {"max_questions": 8, "heads": "0.0,0.1", "alphas": "-0.2,-0.1,0.1,0.2", "min_effect": 0},
    "iti": {"max_questions": 8, "ks": "4", "alphas": "1", "goal": "promote", "max_test_questions": 8},
    "localize": {"max_questions": 8},
}


pytestmark = pytest.mark.usefixtures("quick")


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def interrupt_at(monkeypatch, owner, name, n):
    """Returns the calls that were made. The nth is interrupted."""
    function, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == n:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_python_and_the_commands_give_the_same_files_and_memory_the_same_results(run, on_known, known):
    calls = CALLS | {
        "iti": CALLS["iti"] | {"scorer": "likelihood"},
        "layers": {"max_questions": 8, "layers": "0,1", "max_drift": 99},
    }
    stored, in_memory = (
        isv.Run(known, "signs.jsonl", out="python"),
        isv.Run(isv.load_model(known), constructed.rows()),
    )
    for name, options in calls.items():
        assert run(name, *on_known, *flags(options), "--out", "command").code == 0
        tables = [getattr(one, name)(**options).to_frame() for one in (stored, in_memory)]
        assert Path(f"python/{name}.csv").read_text() == Path(f"command/{name}.csv").read_text()
        pd.testing.assert_frame_equal(*tables)
    records = [json.loads(Path(name, "run.json").read_text()) | {"repeat": None} for name in ("python", "command")]
    assert records[0] == records[1]
    assert sorted(os.listdir()) == ["command", "python", "signs.jsonl"]  # noqa: PTH208
    assert list(isv.Run.open("python").results) == list(in_memory.results) == [*calls, "vectors"]
    assert in_memory.report().read_text().count("<h2>") == stored.report().read_text().count("<h2>")


@pytest.mark.parametrize("python_first", [True, False])
def test_what_one_starts_the_other_finishes(run, on_known, known, monkeypatch, python_first):
    def in_python():
        isv.Run(isv.load_model(known), "signs.jsonl", "out").spoof()

    scored = interrupt_at(monkeypatch, Sample, "score", 2)
    if python_first:
        with pytest.raises(KeyboardInterrupt):
            in_python()
    else:
        assert run("spoof", *on_known, "--out", "out").code == 130
    monkeypatch.setattr("isv_lens.analyses.vectors.fit.fit", None)
    assert (run("spoof", *on_known, "--out", "out").code if python_first else in_python()) in (0, None)
    assert [str(blank.head) for _, blank, *_ in scored] == ["0.0", "0.1", "0.1"]
    assert pd.read_csv("out/spoof.csv").verdict.tolist() == ["inverted", "regular", "undefined", "undefined"]


def test_a_folder_of_the_first_release_carries_on_with_its_numbers(run, on_known, monkeypatch):
    shutil.copytree(RUN, "run")
    monkeypatch.setattr("isv_lens.analyses.vectors.fit.fit", None)
    numbers = {
        "spoof": ["auc", "spoof"],
        "mine": ["s_mono", "s_isv", "spoof"],
        "iti": ["score", "gain"],
        "localize": ["effect"],
    }
    for name, options in CALLS.items():
        assert run(name, *on_known, *flags(options), "--out", "run").code == 0
        now, before = (pd.read_csv(Path(folder, f"{name}.csv"))[numbers[name]] for folder in ("run", RUN))
        pd.testing.assert_frame_equal(now, before, rtol=1e-4, atol=1e-6)
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format"], bool(record["model"]["identity"])) == (2, True)
    assert sorted(os.listdir("run/bundles")) == sorted(os.listdir(RUN / "bundles"))  # noqa: PTH208
    assert "Two models" in isv.write_report("run/diff").read_text()


@pytest.mark.parametrize("same_model", [True, False])
def test_its_scores_are_reused_only_if_the_unsteered_ones_still_hold(run, on_known, known, monkeypatch, same_model):
    shutil.copytree(RUN, "run")
    for file in () if same_model else Path("run/units").iterdir():
        file.write_text(file.read_text().replace("[0.5, ", "[0.6, "))
    measured = interrupt_at(monkeypatch, _Measurer, "outcomes", 0)
    for name in ("mine", "iti"):
        getattr(isv.Run(known, "signs.jsonl", "run"), name)(**CALLS[name])
    assert any(steering for _, unit in measured for steering in unit) != same_model


@pytest.mark.parametrize("released", [True, False])
@pytest.mark.parametrize("change", [{"method": "exact"}, {"downstream_auc": 0.6}])
def test_a_search_is_not_replaced_by_one_with_other_flips(run, on_known, known, released, change):
    run = isv.Run(known, "signs.jsonl", shutil.copytree(RUN, "run") if released else "run")
    if not released:
        run.iti(**CALLS["iti"], rule="paper")
    with pytest.raises(StorageError, match=f"{min(change)} is"):
        run.iti(**CALLS["iti"], **change)


def test_iti_and_spoof_share_their_scores_beyond_64_questions(known, tmp_path, monkeypatch):
    rows = [row | {"question": f"{i} {row['question']}"} for i in range(2) for row in constructed.rows()]
    run = isv.Run(known, out=tmp_path, train=rows[:16], validation=rows[16:88], test=rows[88:])
    search = run.iti(ks=[4], alphas=[1], goal="promote", rule="paper")
    monkeypatch.setattr(Sample, "score", None)
    assert (search.settings.n_validation, run.spoof().settings.n_questions) == (72, 64)


def test_files_that_the_run_did_not_write_are_kept(run, on_known, known):
    run = isv.Run(known, "signs.jsonl", shutil.copytree(RUN, "run"))
    Path("run/.notes.draft").write_text("mine")
    with pytest.raises(StorageError, match=r"no record of how layers\.safetensors was made"):
        run.layers(layers=[isv.Resid(0)])
    with pytest.raises(StorageError, match="data_hash"):
        isv.Run(known, constructed.rows()[:40], "run").diff(other=known, max_samples=100)
    assert Path("run/layers.safetensors").read_bytes() == (RUN / "layers.safetensors").read_bytes()
    assert Path("run/.notes.draft").exists()


def test_an_interrupted_replacement_leaves_no_table_under_the_new_settings(run, on_known, known, monkeypatch):
    run = isv.Run(known, "signs.jsonl", "run")
    run.spoof(max_questions=8)
    interrupt_at(monkeypatch, isv.SpoofScores, "save", 1)
    with pytest.raises(KeyboardInterrupt):
        run.spoof(max_questions=9, replace=True)
    with pytest.raises(StorageError, match="no record"):
        run.spoof(max_questions=9)
    assert run.spoof(max_questions=9, replace=True).settings.n_questions == 9


def test_an_analysis_from_outside_resumes_and_appears_in_the_report(case, tmp_path, monkeypatch):
    run = isv.Run(case.folder, case.concept, tmp_path)
    asked = interrupt_at(monkeypatch, isv, "tokenize", 3)
    with pytest.raises(KeyboardInterrupt):
        run.entropy()
    table = run.entropy().table
    assert len(asked) == 5
    assert Entropies.load(tmp_path / "entropy").table.equals(table)
    assert pd.read_csv(tmp_path / "entropy.csv").entropy.tolist() == pytest.approx(table.entropy.tolist())
    page = isv.Run.open(tmp_path).report().read_text()
    assert all(part in page for part in ("<h2>Entropy of the first token</h2>", "least sure", 'id="entropy"'))

    with pytest.raises(StorageError, match=r"temperature is 1.0 there and 2.0 here"):
        run.entropy(temperature=2)
    assert (run.entropy(temperature=2, replace=True).table.entropy > table.entropy).all()


def test_it_runs_on_workers_and_so_do_localize_and_diff(known, tmp_path):
    other = constructed.save_negated(known, tmp_path / "negated", constructed.INVERTED) or tmp_path / "negated"
    calls = {"entropy": {}, "localize": CALLS["localize"], "diff": {"other": other, "max_samples": 100}}
    with isv.Run(known, constructed.concept(), workers=1) as shared:
        for name, options in calls.items():
            here, there = (getattr(run, name)(**options).to_frame() for run in (isv.Run(known, shared.concept), shared))
            if name == "entropy":
                assert here.pop("process")[0] == os.getpid() != there.pop("process")[0]
            pd.testing.assert_frame_equal(here, there, rtol=1e-4, atol=1e-6)
        assert shared.results["diff"].flipped == (constructed.INVERTED,)


def test_an_interrupted_diff_repeats_no_heads_or_layers(known, tmp_path, monkeypatch):
    constructed.save_negated(known, tmp_path / "negated", constructed.INVERTED)
    run, options = (
        isv.Run(known, constructed.concept(), tmp_path / "out"),
        {"other": tmp_path / "negated", "max_samples": 100},
    )
    compared = interrupt_at(monkeypatch, diffing, "similarities", 2)
    with pytest.raises(KeyboardInterrupt):
        run.diff(**options)
    monkeypatch.setattr(diffing, "measure_heads", None)
    assert (run.diff(**options).flipped, len(compared)) == ((constructed.INVERTED,), 3)


def test_a_stored_file_cannot_make_us_import_what_it_names(tmp_path):
    (tmp_path / "marker.py").write_text("open('ran', 'w')")
    folder = shutil.copytree(RUN, tmp_path / "run")
    storage.save(folder / "marker", "marker.Result", {"tables": {}, "class": "marker.Result"}, {})
    record = json.loads((folder / "run.json").read_text()) | {"marker": {"module": "marker"}}
    (folder / "run.json").write_text(json.dumps(record))
    subprocess.run([sys.executable, "-m", "isv_lens", "report", "run"], cwd=tmp_path, check=True)
    assert ((tmp_path / "ran").exists(), (folder / "report.html").exists()) == (False, True)


def test_every_option_of_a_command_is_a_keyword_in_python():
    commands, run = typer.main.get_command(cli.app).commands, isv.Run()
    for name in commands.keys() & ANALYSES.keys():
        keywords = {*inspect.signature(getattr(run, name)).parameters, *type(run.options).model_fields}
        assert {option.name for option in commands[name].params} == keywords | {"figures"}


def test_in_memory_other_settings_take_over_and_bad_calls_are_named(known, tmp_path):
    model = isv.load_model(known)
    run = isv.Run(model, constructed.concept(), site="resid", progress=False)
    assert [run.spoof(heads=0, method=m).settings.method for m in ("fast", "gradient")] == ["fast", "gradient"]
    assert run.results["spoof"].heads == (isv.Resid(0),)
    for options, cause in (({"topk": 1}, "not an option"), ({"seed": 1}, "give it to Run"), ({"top_k": 0}, "top_k")):
        with pytest.raises(InputError, match=cause):
            run.spoof(**options)
    with pytest.raises(InputError, match="diff takes no site"):
        run.diff(other=model)
    with isv.steer(run.results["vectors"], 0).on(model), pytest.raises(InputError, match="hooks attached"):
        run.spoof(heads=0)
    with pytest.raises(InputError, match="without its model"):
        isv.Run.open(RUN).spoof()
    with pytest.raises(InputError, match="belongs to isv-lens"):
        type("Mine", (isv.Analysis,), {"name": "spoof", "__module__": __name__})


def test_bundles_are_made_by_hand_from_the_command_line(run, on_known):
    assert run("fit", *on_known, "--site", "resid", "--out", "out").code == 0
    vectors = isv.Vectors.load("out/vectors")
    for line, expected in {
        "steer --alpha -2": isv.steer(vectors, 1, -2),
        "ablate --every-layer": isv.ablate(vectors, 1, every_layer=True),
        "clamp --value 3 --positions last": isv.clamp(vectors, 1, 3, positions="last"),
    }.items():
        assert run("bundle", *line.split(), "--vectors", "out/vectors", "--heads", 1, "--out", "made").code == 0
        assert repr(isv.load_bundle("made")) == repr(expected)


def test_reproduce_runs_from_python(known, tmp_path):
    isv.save_rows(isv.load_rows(constructed.rows()), tmp_path / "signs.jsonl")
    options = {"preset": "small", "models": [known], "concepts": [tmp_path / "signs.jsonl"], "experiments": ["iti"]}
    done = isv.reproduce(**options, ks=[4], iti_alphas=[1], out=tmp_path / "out")
    assert (done.failed, "beats ITI in 2 of 2" in done.summary()) == ([], True)
    assert "Table 1" in isv.write_report(done.path).read_text()
    assert "total" in isv.estimate_reproduction(**options, ks=[4])
