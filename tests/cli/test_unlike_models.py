"""The commands on Gemma 4, whose heads have two widths, and on Qwen 3.5, which has heads in some layers only."""

from pathlib import Path

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.core.display import printable
from tests.support import tiny

pytestmark = [pytest.mark.bridge, pytest.mark.usefixtures("quick")]


@pytest.fixture(params=["gemma4", "qwen3.5"])
def unlike(request, cases):
    return cases(request.param)


@pytest.fixture
def command(run, unlike):
    isv.save_rows(isv.load_rows(tiny.rows()[:40]), "rows.jsonl")

    def call(name, *options, code=0):
        done = run(name, "--model", unlike.folder, "--concept", "rows.jsonl", "--out", "out", *options)
        assert done.code == code, done.err
        return done

    return call


def only(name):
    return pytest.mark.parametrize("unlike", [name], indirect=True)


def heads_in(file):
    return set(pd.read_csv(file)[["layer", "head"]].itertuples(index=False, name=None))


@only("qwen3.5")
def test_scores_patching_and_the_report_list_the_heads_that_exist(command, run, unlike):
    heads = set(unlike.vectors.shape.all_heads())
    command("spoof", "--min-auc", 0, "--method", "gradient", "--top-k", 99, "--max-questions", 8)
    assert heads_in("out/spoof.csv") == heads
    command("localize", "--max-questions", 2, "--shots", 1, "--top-k", 2, "--method", "screen")
    assert heads_in("out/localize.csv") == heads
    assert run("report", "out").code == 0
    assert f"of {len(heads)} heads" in Path("out/report.html").read_text()


@only("gemma4")
def test_heads_of_both_widths_are_mined_beside_random_directions(command):
    command("mine", "--min-auc", 0, "--heads", "0.0,1.1", "--alphas", "-2,-1,1,2", "--max-questions", 8)
    curves = isv.Mining.load("out/mine").curves
    assert set(curves.query("direction == 'random'")["layer"]) == {0, 1}


def test_explain_is_refused_before_any_work(command):
    refusal = command("explain", code=1).err.strip().splitlines()[-1]
    assert "cannot be explained" in refusal
    assert not Path("out/vectors.safetensors").exists()


@only("qwen3.5")
def test_diff_with_itself_finds_every_head_unchanged(command, unlike):
    command("diff", "--other", unlike.folder, "--max-samples", 200, "--min-auc", 0)
    assert heads_in("out/diff-heads.csv") == set(unlike.vectors.shape.all_heads())
    assert pd.read_csv("out/diff-heads.csv")["cosine"].min() == pytest.approx(1)


def test_generate_steers_with_a_stored_bundle(run, unlike):
    heads = unlike.vectors.shape.all_heads()[3:5]  # of two layers
    isv.steer(unlike.vectors, heads, 40).save("bundle")
    done = run("generate", "--bundle", "bundle", "--max-new-tokens", 4, "Hm?")
    assert f"steered: {printable(unlike.plain.text('Hm?', 4, unlike.offsets(heads, 40)))}" in done.out


FEW = ["--min-auc", 0, "--goal", "promote", "--alphas", 1, "--scorer", "likelihood", "--max-questions", 8]


@only("qwen3.5")
def test_iti_steers_no_more_heads_than_there_are(command, unlike):
    heads = set(unlike.vectors.shape.all_heads())
    assert f"from 1 to {len(heads)}," in command("iti", *FEW, "--ks", len(heads) + 1, code=1).err
    command("iti", *FEW, "--rule", "paper", "--ranking", "probe", "--ks", len(heads))
    assert {item.site for item in isv.load_bundle("out/bundles/iti-promote").interventions} == heads


@only("gemma4")
def test_heads_of_both_widths_are_probed_and_optimised(command, unlike):
    assert isv.probe_accuracy(unlike.model, unlike.vectors, unlike.concept).shape == (6, 4)
    command("compare", *FEW, "--ks", 16, "--steps", 1, "--methods", "optimised")
    bundle = isv.load_bundle("out/bundles/compare-optimised-promote")
    assert {len(item.tensor) for item in bundle.interventions} == {8, 16}
