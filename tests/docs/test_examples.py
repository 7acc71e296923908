"""Runs the code in the README, the manual and the notebooks.

A narrow random model with SmolLM2-135M's layers, heads and tokenizer stands in for every other,
 and each concept is cut to a few rows, so that this takes minutes.
"""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pandas as pd
import pytest
import transformers as hf

import isv_lens as isv
from isv_lens import cli
from isv_lens.analyses.analysis import ANALYSES
from isv_lens.core.result import RESULTS
from isv_lens.data.catalog import CATALOG
from isv_lens.models.planning import ALIASES, plan_model
from isv_lens.run import loader
from isv_lens.run import options as run_options
from isv_lens.scoring import Task
from tests.support import tiny
from tests.support.helper_server import HelperServer

pytestmark = pytest.mark.bridge
ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```" in page.read_text()]


def marked(row):
    """So that random heads detect the concept."""
    return replace(row, positive=tuple(answer and f"{answer} Joy joy joy joy!" for answer in row.positive))


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("narrow"), ALIASES["smollm2-135m"]
    config = hf.AutoConfig.from_pretrained(source, hidden_size=36, head_dim=4, intermediate_size=48)
    tiny.random_model(config).float().save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return SimpleNamespace(plan=plan_model(folder, "cpu"), model=isv.load_model(folder, device="cpu"))


@pytest.fixture
def small(narrow, monkeypatch, tmp_path):
    """The files that the manual names, in an empty folder, and stand-ins for what is large or remote."""
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(tiny.rows())
    frame.to_csv("my-concept.csv", index=False)
    frame[:20].to_json("t.jsonl", orient="records", lines=True)
    frame[20:40].to_json("v.jsonl", orient="records", lines=True)
    prompts = pd.DataFrame({"prompt": frame.question[:60], "label": ["harmful", "harmless"] * 30})
    prompts.to_csv("prompts.csv", index=False)
    for label, side in prompts.groupby("label"):
        Path(f"{label}.txt").write_text("\n".join(side.prompt))
    load, write = isv.load_concept, Task.write

    def few_rows(source=None, **options):
        named = isinstance(source, str) and source in CATALOG
        whole = load("optimism", name=source) if named else load(source, **options)
        train, validation, test = ([*map(marked, rows[:16])] for rows in (whole.train, whole.validation, whole.test))
        return replace(whole, train=tuple(train), validation=tuple(validation[:8]), test=tuple(test[:8]))

    monkeypatch.setattr(isv, "load_model", lambda *args, **options: narrow.model)
    monkeypatch.setattr(loader, "plan_model", lambda *args: narrow.plan)
    monkeypatch.setattr(loader, "load_planned", lambda *args: narrow.model)
    monkeypatch.setattr("isv_lens.analyses.options.HeadChoice.most_heads", lambda *_: 2)
    monkeypatch.setattr(Task, "write", lambda self, asked, n, *enough: write(self, asked, 2, *enough))
    for name, grid in (
        ("steering.config.PAPER_KS", [4]),
        ("steering.config.PAPER_ALPHAS", [1]),
        ("steering.config.CPU_KS", [4]),
        ("steering.config.CPU_ALPHAS", [1]),
        ("steering.search.WIDER_SCALES", [1]),
        ("steering.iti.N_STEPS", 1),
        ("compare.compute.CPU_STEPS", 1),
        ("compare.compute.CPU_ALPHAS", [1]),
        ("mining.config.PAPER_ALPHAS", [-2, -1, 1, 2]),
    ):
        monkeypatch.setattr(f"isv_lens.analyses.{name}", grid)
    monkeypatch.setattr("isv_lens.analyses.vectors.fit.N_REFITS", 1)
    monkeypatch.setattr("isv_lens.analyses.steering.held_out.N_RANDOM_FLIPS", 1)
    monkeypatch.setattr("isv_lens.scoring.encoders.MIN_AUC", 0)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_EXTRA_LOSS", 100)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.damage.MOST_CHECKED", 4)
    monkeypatch.setattr("isv_lens.scoring.damage.Damage.known", [])
    monkeypatch.setattr("lm_eval.simple_evaluate", lambda *_, **__: None)  # it would download; its own test runs it
    for owner in (isv, run_options):
        monkeypatch.setattr(owner, "load_concept", few_rows)
    # The manual defines an analysis, which must not replace another test's of that name.
    with HelperServer() as server, patch.dict(ANALYSES), patch.dict(RESULTS):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield {"frame": frame.rename(columns={"question": "prompt_text"}), "url": server.url}


def run_shell(block):
    """Our own commands. Those that install or start other programs are CI's, or the reader's."""
    for line in block.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^|bin/)isv-lens (.*)", line):
            assert not cli.app(shlex.split(match[1], comments=True), standalone_mode=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_pages_code_runs_from_top_to_bottom(page, small):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for language, block in blocks:
        block = re.sub(r"http://127\.0\.0\.1:\d+/v1", small["url"], block)
        if language == "python":
            exec(compile(block, page.name, "exec"), small)
        elif language in ("sh", "bash"):
            run_shell(block)
        elif language == "json":
            assert isv.load_rows([json.loads(line) for line in block.splitlines()])
        else:
            assert language in ("text", "toml")


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_each_notebook_runs(notebook, small):
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), notebook.name, "exec"), small)
    assert small["vectors"].discriminative()


def test_the_site_builds_with_its_generated_reference(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "-q", "-f", ROOT / ".mkdocs.yml", "-d", tmp_path], check=True
    )
    page = (tmp_path / "reference" / "index.html").read_text()
    assert all(name in page for name in ("spoof_scores", "--top-k"))
