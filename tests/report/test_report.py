import html
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens import report
from isv_lens.core.display import listed
from isv_lens.core.errors import MismatchError
from isv_lens.report import content
from isv_lens.run.folder import RunFolder
from tests.plots.synthetic import Synthetic
from tests.support import constructed

made = Synthetic()


def findings(result):
    return [list(sentences) for sentences in result.findings()]


def test_the_findings_say_what_the_numbers_say():
    spoof, (mined,), (promote, suppress) = findings(made.scores)[0], findings(made.mining), findings(made.search)
    worst = min((one for one in made.scores if one.downstream), key=lambda one: one.spoof)
    assert spoof[0].startswith(f"{sum(one.ci_high < 0 for one in made.scores)} of 8 heads are inverted")
    assert str(worst.head) in " ".join(spoof)
    inverted = [str(one.head) for one in made.scores.responses[1::3]]
    assert mined[:3] == [
        f"By the model's behaviour, 3 of 8 mined heads steer backwards: {listed(inverted)}.",
        "By the optimism score on validation: 3 ISVs, 4 RSVs and 1 neither.",
        "On test, 4 of the 4 selected as the strongest had the same kind again.",
    ]
    assert promote[0] == "To promote the concept, ITI-RRF is better than ITI."
    assert suppress[0] == "To suppress the concept, ITI-RRF is worse than ITI."
    assert "0.500 unsteered, 0.300 with ITI and 0.400 with ITI-RRF: a gain towards the goal of -0.100" in suppress[1]


def test_no_win_is_claimed_within_the_interval_and_no_unsteered_text_as_steered():
    table = made.search.table.assign(gain_low=-0.01)
    assert "not clearly different" in findings(replace(made.search, table=table))[0][0]
    search = replace(made.search, table=table.assign(k=table.k.where(table.method != "iti", 0)))
    assert findings(search)[0][0].endswith("is better than no steering.")
    assert "Every setting of ITI did too much damage" in findings(search)[0][-1]
    assert list(next(search.generations()).answers) == ["Unsteered", "ITI-RRF, k 4, alpha 1"]


def test_damage_stands_beside_the_score_in_words_and_in_the_figure():
    is_rrf = made.search.table.method == "iti-rrf"
    search = replace(made.search, table=made.search.table.assign(degraded=0.25 * is_rrf, drift=0.5 * is_rrf))
    headline, *rest = findings(search)[0]
    assert headline.endswith("ITI-RRF is better than ITI, and 25% of its answers are degraded.")
    assert "Damage with ITI-RRF: 25% degraded, drift 0.500." in rest
    assert sum(note.text.endswith("25% degraded, drift 0.500") for note in search.plot().layout.annotations) == 2


@pytest.mark.parametrize("goals", [["promote"], ["promote", "suppress"]])
def test_where_no_setting_passed_nothing_is_said_to_be_steered_and_no_gain_is_given(goals):
    table = made.search.table.copy()
    table.loc[table.goal.isin(goals), ["k", "gain", "gain_low", "gain_high"]] = 0
    search = replace(made.search, table=table)
    assert findings(search)[0][0].startswith("Nothing was steered to promote the concept: every setting")
    assert "Nothing was steered" in search.plot().to_json()
    assert "+0.000" not in "".join([*search.tables()[0].rows[2], *findings(search)[0], search.plot().to_json()])


def test_a_term_is_defined_once_where_it_is_first_used(tmp_path):
    page = isv.write_report(made.save(tmp_path)).read_text()
    terms = re.findall("<dfn>(.*?)</dfn>", page[: page.index('id="maps"')])
    assert {"spoof score", "inverted", "AUC", "ISV", "ITI-RRF", "degraded"} <= set(terms)
    assert (len(terms), "CAA" in terms) == (len(set(terms)), False)
    assert page.index("steer backwards") < page.index("<dfn>ISV") < page.index("To promote")
    assert "\nAUC: how well" in made.scores.summary()


def test_a_leading_result_opens_the_page_with_its_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(isv.ItiSearch, "leads", True)
    page = isv.write_report(made.save(tmp_path)).read_text()
    places = [page.index(part) for part in ('id="iti"', "heads are inverted", 'id="about-iti"', 'id="maps"')]
    assert (places, isv.Comparison.leads) == (sorted(places), True)


def test_the_count_of_detecting_heads_follows_min_auc(known, tmp_path):
    run = isv.Run(known, constructed.concept(), tmp_path, progress=False)
    run.spoof(min_auc=0.6, method="gradient")
    assert "detect the concept with an AUC of at least 0.6." in run.report().read_text()
    n = int((made.vectors.auc >= 0.6).sum())
    assert n != len(made.vectors.discriminative())
    assert findings(made.vectors.in_run(run.folder.record()))[0][0].startswith(f"{n} of 24 heads")


def test_each_answer_stands_under_its_own_steering():
    promote, head = (next(result.generations()) for result in (made.search, made.mining))
    assert [(a.answer.split()[0], a.degraded) for a in content.side_by_side(promote)[0][1]] == [
        ("baseline", False),
        ("iti", True),
        ("iti-rrf", False),
    ]
    assert list(head.answers) == ["alpha -4", "alpha +8"]
    assert [a.answer.split()[0] for a in content.side_by_side(head)[0][1]] == ["-4.0", "8.0"]


def test_the_table_keeps_heads_that_only_one_command_measured():
    table = content.site_table([Synthetic(n_scored=3, method="gradient").scores, made.mining, made.vectors])
    frame = pd.DataFrame([[cell.order for cell in row] for row in table.rows], columns=[c.name for c in table.columns])
    assert (frame["spoof"].count(), frame["kind"].count()) == (2, 8)
    assert frame["auc"].tolist() == [made.vectors.auc[site] for site in table.sites]
    assert [row[0].text for row in table.rows] == list(map(str, table.sites))


@pytest.mark.parametrize("stages", [(), ("spoof",), ("mine",), ("spoof", "iti")])
def test_a_report_has_the_parts_that_its_folder_has(tmp_path, stages):
    page = isv.write_report(Synthetic(method="gradient").save(tmp_path, stages)).read_text()
    for stage, name in (("spoof", "spoof-map"), ("mine", "mining"), ("iti", "iti-grid")):
        assert (f'id="{name}"' in page) == (stage in stages)
    assert ("small-alpha limit" in page) == ("spoof" in stages)


def test_a_result_with_only_a_map_is_explained_beside_it_and_has_no_empty_section(tmp_path):
    page = isv.write_report(made.save(tmp_path)).read_text().split("<script>")[0]
    assert re.findall(r'id="about-(\w+)"', page) == ["mine", "iti"]
    assert set(re.findall(r'href="#about-(\w+)"', page)) == {"mine", "iti"}
    maps = html.unescape(page[page.index('id="maps"') : page.index('id="spoof-map"')])
    assert (made.scores.about in maps, made.vectors.about in maps) == (True, True)
    assert "In float32. Layers and heads count from 0" in " ".join(page.split())


def test_the_header_says_what_is_steered_where_that_is_no_head(tmp_path):
    vectors = Synthetic(size=(6, 2)).vectors
    first = {"projections": vectors.projections[..., :1], "mu": vectors.mu[:, :1]}
    vectors = replace(vectors, **first, provenance=vectors.provenance.model_copy(update={"site": "mlp"}))
    page = report.write_page(tmp_path, [vectors], {}).read_text()
    assert ("mlp.12 is the MLP output of layer 12" in page, "head 12.3 is layer 12" in page) == (True, False)


def test_results_from_other_vectors_are_refused(tmp_path):
    Synthetic(size=(5, 4)).scores.save(made.save(tmp_path, ()) / "spoof")
    with pytest.raises(MismatchError, match="other vectors"):
        isv.write_report(tmp_path)


def test_the_recorded_commands_repeat_the_run_and_report_needs_no_model(run, on_known, monkeypatch):
    monkeypatch.setattr("isv_lens.scoring.fluency.N_TOKENS", 3)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    out, on_known[1] = Path("my run"), shutil.copytree(on_known[1], "model")
    for command in ("spoof", "mine --alphas -0.2,-0.1,0.1,0.2 --min-effect 0", "iti --ks 4 --alphas 1 --rule paper"):
        assert "report.html" in run(*command.split(), *on_known, "--out", out).err.splitlines()[-1]
    page = (out / "report.html").read_text()
    assert "1 of 4 heads is inverted" in page
    assert "1 of 4 mined heads steers backwards" in page

    commands = json.loads((out / "run.json").read_text())["repeat"]["commands"]
    shutil.rmtree(out)
    for line in commands:
        run(*shlex.split(line)[1:])
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    (out / "report.html").unlink()
    assert run("report", out, "--figures", "html").code == 0
    assert (out / "report.html").read_text() == page
    assert {"spoof-map.html", "iti-grid.html", "head-0.1-response.html"} < {f.name for f in out.glob("figures/*")}


def test_a_failed_report_loses_no_result(run, on_known, monkeypatch):
    monkeypatch.setattr("isv_lens.report.content.site_table", None)
    done = run("spoof", *on_known, "--out", "out")
    assert (done.code, "inverted" in done.out, len(isv.SpoofScores.load("out/spoof"))) == (0, True, 4)
    assert done.err.splitlines()[-1] == "To try again: isv-lens report out"


def test_without_a_browser_the_report_is_still_written(run, on_known, monkeypatch):
    monkeypatch.setattr("choreographer.browsers.Chromium.find_browser", lambda **options: None)
    for command, code in ((["spoof", *on_known, "--out", "out"], 0), (["report", "out"], 1)):
        done = run(*command, "--figures", "png")
        assert (done.code, "need Chrome or Chromium" in done.err, Path("out/report.html").exists()) == (
            code,
            True,
            True,
        )
        Path("out/report.html").unlink()


def test_report_refuses_a_folder_that_is_no_run(run):
    done = run("report", "nowhere")
    assert (done.code, "not a run's folder" in done.err, Path("nowhere").exists()) == (1, True, False)


def test_csv_text_that_starts_like_a_formula_stays_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "a=b"]
    table = pd.read_csv(RunFolder(tmp_path).write_table("t.csv", pd.DataFrame({"=text": texts, "number": -0.5})))
    assert table["'=text"].tolist() == [f"'{text}" for text in texts[:-1]] + ["a=b"]
    assert table["number"].tolist() == [-0.5] * 6
