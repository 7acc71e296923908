import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import isv_lens as isv
from isv_lens.analyses.spoof.score import Sample
from isv_lens.analyses.steering.config import Iti
from isv_lens.core.sites import Shape
from isv_lens.data.catalog import CATALOG, FOLDER_VARIABLE
from isv_lens.engine import BatchRunner
from isv_lens.models import planning
from isv_lens.paper import tables
from isv_lens.paper.config import ReproduceOptions
from isv_lens.paper.departures import with_departures
from isv_lens.paper.estimate import gpu_hours
from isv_lens.paper.experiments import Departure
from isv_lens.paper.protocol import Protocol
from isv_lens.run import loader
from isv_lens.scoring import choice
from isv_lens.scoring.judge.rubric import BUILT_IN
from tests.plots.browser import needs_chromium, opened
from tests.support import constructed
from tests.support.judge_server import JudgeServer, error
from tests.support.scripted import script_texts

SMALL = ["--preset", "small", "--mining-alphas", "-0.2,-0.1,0.1,0.2", "--ks", 4, "--iti-alphas", 1]


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """It is also the default endpoint, so no test can reach another."""
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 2)
    # Each run's own report is tested elsewhere, and would take most of the time here.
    monkeypatch.setattr("isv_lens.report.write_page", lambda folder, *_: Path(folder, "report.html").touch())
    with JudgeServer(lambda record: (4 if "+" in record["answer"] else 1, False)) as found:
        monkeypatch.setenv("OPENAI_BASE_URL", found.url)
        yield found


@pytest.fixture
def reproduce(run, known, tmp_path):
    """On the constructed model and its concept, unless later options say otherwise."""
    isv.save_rows(isv.load_rows(constructed.rows()), tmp_path / "signs.jsonl")
    shutil.copytree(known, tmp_path / "first")
    return lambda *more: run("reproduce", "--models", "./first", "--concepts", "signs.jsonl", "--out", "out", *more)


@pytest.fixture
def judged(server):
    judge = ["--judge-url", server.url, "--judge-cache", "cache", "--rubric", "optimism", "--judge-tokens", 2]
    return [*judge, "--max-questions", 8]


def protocol(**design):
    return Protocol(ReproduceOptions(**design))


def test_a_pair_gives_what_mine_and_iti_give_and_resumes_with_no_work(reproduce, run, monkeypatch):
    done = reproduce(*SMALL)
    assert done.code == 0
    alone = ["--model", "./first", "--concept", "signs.jsonl", "--max-questions", 16, "--out", "alone"]
    run("mine", *alone, "--alphas", "-0.2,-0.1,0.1,0.2", "--min-effect", 0)
    run("iti", *alone, "--ks", 4, "--alphas", 1, "--rule", "paper")
    ours, searched = pd.read_csv("out/table1.csv").dropna(subset="score"), pd.read_csv("alone/iti.csv")
    columns = ["goal", "method", "score", "std", "gain"]
    pd.testing.assert_frame_equal(
        ours[columns], searched.query("method != 'random-flip'")[columns].set_axis(ours.index)
    )
    mined, columns = pd.read_csv("alone/mine.csv").query("split == 'test'"), ["head", "kind", "s_mono", "spoof"]
    assert pd.read_csv("out/figure4.csv")[columns].values.tolist() == mined[columns].values.tolist()
    assert set(isv.Mining.load("out/first/signs/open-ended/mine").curves.direction) == {"mu"}
    assert pd.read_csv("out/first/signs/open-ended/spoof.csv").near_zero.isna().all()
    assert ours.paper_score.isna().all()
    assert "ITI-RRF beats ITI in 2 of 2 comparisons" in done.out
    for what in ("model: first", "concept: signs", "scorer: likelihood", "ks: 4", "alphas: -0.2", "questions"):
        assert f"\n- {what}" in done.out

    before = {file: file.read_text() for file in Path("out").glob("*.csv")}
    predict = BatchRunner.predict
    monkeypatch.setattr(
        BatchRunner, "predict", lambda self, steerings=((),): predict(self) if not any(steerings) else None
    )
    monkeypatch.setattr(Sample, "score", None)
    assert reproduce(*SMALL).out == done.out
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    assert "ks is [4] there and [2] here" in reproduce(*SMALL, "--ks", 2, "--models", "other").err
    assert reproduce(*SMALL).code == 1  # and this failure takes nothing away
    assert {file: file.read_text() for file in before} == before
    assert "single run" in reproduce(*SMALL, "--out", "alone").err


def test_failures_stop_no_other_pair_and_one_model_is_loaded_at_a_time(reproduce, monkeypatch):
    shutil.copytree("first", "second")
    load, search, loaded = loader.load_planned, Iti.compute, []

    def load_alone(plan, adapter):
        assert not any(weight() is not None for weight in loaded)
        model = load(plan, adapter)
        loaded.append(weakref.ref(next(model.blocks[0].parameters())))
        return model

    def fail_on_first(config, job):
        if job.loader.name == "first":
            config.fit(job)
            raise MemoryError("no <img src=x onerror='window.ran=1'> room")
        return search(config, job)

    monkeypatch.setattr("isv_lens.run.loader.load_planned", load_alone)
    monkeypatch.setattr(Iti, "compute", fail_on_first)
    done = reproduce(*SMALL, "--models", "./first,./absent,./second", "--concepts", "lost.csv,signs.jsonl")
    assert (done.code, len(loaded)) == (1, 2)
    assert done.err.index("Failed: absent: There is no model folder") < done.err.index("Experiment ")
    assert "Failed: first, signs, iti: MemoryError" in done.err
    assert "9 of the experiments failed" in done.err
    assert set(pd.read_csv("out/table1.csv").dropna(subset="score").model) == {"second"}
    assert pd.read_csv("out/figure4.csv").model.tolist() == ["first", "first", "second", "second"]
    assert "no &lt;img" in Path("out/report.html").read_text()


def test_a_judge_fills_table_1_beside_the_papers_within_the_dry_runs_bound(reproduce, judged, server, monkeypatch):
    monkeypatch.setitem(planning.ALIASES, "olmo-3-7b", "./first")
    monkeypatch.setitem(CATALOG, "myopia", replace(CATALOG["myopia"], file="signs.jsonl", sizes=(16, 16, 16)))
    monkeypatch.setenv(FOLDER_VARIABLE, ".")
    options = [*judged, "--concepts", "myopia", "--experiments", "iti,examples", "--ks", 4, "--iti-alphas", 20]
    total = next(line for line in reproduce(*options, "--dry-run").out.splitlines() if "total" in line)
    assert (server.calls, Path("out").exists()) == ([], False)

    stopped = reproduce(*options, "--max-calls", 12)
    assert (stopped.code, len(server.calls)) == (1, 12)
    assert "Failed: olmo-3-7b, myopia, examples: The judge has made its 12 calls" in stopped.err
    done = reproduce(*options)
    assert done.code == 0
    assert len(server.calls) < int(total.split()[-1].replace(",", ""))
    pair = "model == 'olmo-3-7b' and concept == 'myopia' and method == 'iti-rrf'"
    scores, chosen = pd.read_csv("out/table1.csv").query(pair), pd.read_csv("out/table4.csv").query(pair)
    assert scores[["score", "paper_score"]].values.tolist() == [[4, 2.28], [1, 1.67]]
    assert chosen[["k", "alpha", "paper_k", "paper_alpha"]].values.tolist() == [[4, 20, 32, 0.75], [4, -20, 96, -1]]
    assert {"judge", "rubrics", "splits", "answer length"} < set(scores.departures.iloc[0].split("; "))
    assert "- model:" not in done.out
    curves = pd.read_csv("out/figure2-examples.csv").query("split == 'test' and alpha == 70")
    assert curves.set_index("kind").score.to_dict() == {"isv": 1, "rsv": 4}


@needs_chromium
def test_the_choice_setting_is_pooled_over_pairs_and_drawn_offline(reproduce, run, cases, monkeypatch):
    monkeypatch.setattr(choice, "_require_an_answer", lambda *_: None)  # random weights give no letter
    monkeypatch.setattr(choice, "_collapsed", lambda _: False)
    options = ["--experiments", "mining", "--concepts", "optimism", "--max-questions", 8, "--min-auc", 0.4]
    options += ["--top-k", 6, "--mining-alphas", "-20,-9,9,20"]
    for name in ("llama", "qwen2"):  # a later call adds to the folder
        shutil.copytree(cases(name).folder, name)
        assert reproduce(*options, "--models", f"./{name}").code == 0
    mined = [pd.read_csv(f"out/{name}/optimism/choice/mine.csv").assign(model=name) for name in ("llama", "qwen2")]
    heads = pd.concat(mined).set_index(["model", "layer", "head"])
    tested = (
        heads.query("split == 'test'").assign(kind=heads.query("split == 'validation'").kind).dropna(subset="spoof")
    )
    regular = tested.kind == "rsv"
    summary = pd.read_csv("out/figure4-summary.csv", index_col="from")
    assert summary.auc.to_dict() == {"ours": pytest.approx(roc_auc_score(regular, tested.spoof)), "paper": 0.91}
    assert summary.accuracy["ours"] == pytest.approx(np.mean(regular == (tested.spoof >= 0)))
    strength = tested.s_mono.abs() * np.where(regular, tested.s_rsv, tested.s_isv)
    for row in pd.read_csv("out/figure5.csv").itertuples():
        assert row.n_isv + row.n_rsv == (strength >= row.strength - 1e-12).sum()
    assert set(pd.read_csv("out/figure2-mining.csv").model) == {"llama", "qwen2"}

    Path("out/report.html").unlink()
    assert run("report", "out").code == 0
    with opened(Path("out/report.html").resolve()) as page:
        page.wait_for_selector("body.ready")
        assert page.locator(".js-plotly-plot").count() == 4
        assert "the top 6 by AUC" in page.inner_text("#mining")
        assert Path("out", page.get_attribute("#runs a", "href")).exists()


def test_the_default_is_the_papers_protocol_on_any_device():
    paper, concept = protocol(), isv.load_concept()
    assert sum(len(paper.experiments(model)) for model in paper.models) == 45
    assert [paper.scorer(kind) for kind in paper.kinds] == ["choice", "judge", "judge"]
    assert (len(paper.mining("mining").grids(False)["alphas"]), paper.mining("mining").min_effect) == (43, 0)
    assert [paper.n_questions("iti", name, *CATALOG[name].sizes[1:]) for name in ("wealth", "truthfulqa")] == [
        (200, 641),
        (326, 412),
    ]
    mining, search, examples = paper.experiments("olmo-3-7b")[-3:]
    on_olmo = [replace(concept, known_as="truthfulqa"), "allenai/Olmo-3-7B-Instruct", Shape(32, 32, 128)]
    options = [paper.analysis(one, *on_olmo) for one in (mining, search, examples)]
    assert [(one.setting, getattr(one, "top_k", None), one.max_questions, one.downstream_auc) for one in options] == [
        ("choice", 1024, 112, None),
        ("open-ended", None, 64, 0.8),
        ("open-ended", 128, 112, 0.8),
    ]
    departures = with_departures(search, paper, (52, 326, 412)).departures
    assert [one.what for one in departures] == ["splits", "prompt", "judge", "rubrics", "decoding"]
    changed = protocol(min_auc=0.7, judge_model="gpt-4.1-mini")
    now = {one.what for one in with_departures(search, changed, (52, 326, 412)).departures}
    assert now ^ {one.what for one in departures} == {"judge", "--min-auc"}


def test_a_rubrics_path_reaches_neither_the_departures_nor_the_page():
    given = protocol(rubric="/home/ada/my work/tone.toml")
    experiment = with_departures(given.experiments()[1], given, (1, 1, 1))
    assert {row.what: row.ours for row in experiment.departures}["rubrics"] == "tone.toml for every concept"
    stored = Departure(what="rubrics", ours="/home/ada/tone.toml for every concept", paper="not stated")
    shown = tables.departures([experiment.model_copy(update={"departures": (stored,)})])
    assert shown.rows == [["rubrics", "tone.toml for every concept", "not stated"]]


def test_a_rubric_is_recorded_by_its_name_and_contents(reproduce, judged, tmp_path):
    rubric = Path(shutil.copy(BUILT_IN["optimism"], tmp_path / "tone.toml"))
    options = [*judged, "--rubric", rubric, "--experiments", "iti", "--ks", 4, "--iti-alphas", 20]
    assert reproduce(*options).code == 0
    record = Path("out/run.json")
    assert json.loads(record.read_text())["reproduce iti"]["rubric"] == "tone.toml"
    record.write_text(record.read_text().replace('"tone.toml"', json.dumps(str(rubric))))  # as format 1 has it
    assert reproduce(*options).code == 0
    assert str(tmp_path) not in record.read_text()
    rubric.write_text(rubric.read_text() + "\n# changed")
    assert "rubric_hash" in reproduce(*options).err


def test_a_race_is_a_departure_and_never_the_default():
    assert not protocol().mining("mining").race
    raced = protocol(race=True)
    assert (raced.settings("mining")["race"], raced.settings("examples")["race"]) == (True, False)
    assert "race" in [row.what for row in with_departures(raced.experiments()[0], raced, (1, 1, 1)).departures]


def test_the_hours_of_the_papers_grid_follow_from_its_counts():
    sizes = {name: CATALOG[name].sizes for name in protocol().concepts}
    n_validation, n_test = (sum(split[i] for split in sizes.values()) for i in (1, 2))
    questions = 300 * 43 * n_validation + 2 * (6 * 43 + 1) * n_test
    assert gpu_hours(protocol(), sizes)["mining"] == pytest.approx((questions * 80 * 30e9 / 100e12 / 3600, 0))


def test_only_the_papers_own_models_and_concepts_take_its_names():
    own = protocol(models="Qwen/Qwen2.5-14B-Instruct,./olmo-3-7b", concepts="Wealth,data/wealth.csv")
    assert [*own.models, *own.concepts] == ["qwen-2.5-14b", "olmo-3-7b-own", "wealth", "wealth-own"]


def test_a_dry_run_needs_no_weights_key_or_data_and_goes_on_past_a_model_it_cannot_reach(reproduce, run, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("The hub is down.")

    monkeypatch.setattr(planning, "hf_hub_download", unreachable)
    monkeypatch.setattr(planning, "free_memory", lambda device: 0)
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    monkeypatch.setattr("isv_lens.data.catalog._download", None)
    monkeypatch.setenv(FOLDER_VARIABLE, "empty")
    done = run("reproduce", "--dry-run", "--models", "gemma-3-12b,./first")
    assert (done.code, Path("runs").exists()) == (0, False)
    assert "gemma-3-12b: memory and heads unknown. Cannot load google/gemma-3-12b-it" in done.out
    assert "2 layers of 2 heads, each 4 wide. It needs at least" in done.out
    lines = {tuple(line.split()[:3]): line.split()[3:] for line in done.out.splitlines()}
    calls = (2 * 2 * 6 * 19 + 1) * 171 + 5 * 176 + 1
    assert lines["gemma-3-12b", "refusal", "iti"][-3:] == [f"{128 * 20:,}", "462", f"{calls:,}"]
    assert lines["gemma-3-12b", "refusal", "mining"][-3] == "?"
    assert "raise --max-calls" in done.out


def test_a_wrong_key_is_found_before_any_weights_load(reproduce, judged, server, monkeypatch):
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    server.script.append(error(401))
    done = reproduce(*judged)
    assert (done.code, Path("out").exists()) == (1, False)
    assert "the key is missing or wrong" in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no rubric for 'signs'"),
        ("--experiments table", "one of mining, iti, examples"),
        ("--models gemma-3-12b,google/gemma-3-12b-it", "share a folder"),
        ("--concepts a,,b", "between commas"),
        ("--mining-alphas 1,2,3,4", "both signs"),
        ("--iti-alphas -1", "positive"),
        ("--preset small --judge-model x", "--iti-scorer judge"),
        ("--preset small --experiments mining,examples", "Choose one"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(reproduce, monkeypatch, arguments, cause):
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    done = reproduce(*arguments.split())
    assert (done.code, Path("out").exists()) == (1, False)
    assert cause in done.err.splitlines()[-1]


def test_a_reproduction_in_which_all_fails_still_says_why(reproduce):
    assert reproduce(*SMALL, "--experiments", "iti", "--ks", 5).code == 1
    (one,) = json.loads(Path("out/experiments.json").read_text())["experiments"]
    assert "from 1 to 4" in one["error"]
    assert "from 1 to 4" in Path("out/report.html").read_text()


def test_a_race_selects_three_of_each_kind_on_any_device(llama):
    raced = protocol(race=True)
    experiment = next(each for each in raced.experiments() if each.kind == "mining")
    options = raced.analysis(experiment, llama.concept, "llama", llama.vectors.shape).model_dump(exclude_unset=True)
    assert options["n_selected"] == 3
