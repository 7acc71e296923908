"""Runs the code in the README, the manual and the notebooks as it is written, apart from its sizes."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import nbformat
import pytest
from nbclient import NotebookClient

import isv_lens as isv
from isv_lens import analyses, cli
from isv_lens.analyses.analysis import ANALYSES
from isv_lens.core.result import RESULTS
from tests.docs import stand_ins
from tests.docs.shrinking import Shrinker
from tests.support.helper_server import HelperServer

analyses.import_built_in("result")  # or they would register during a page, and be forgotten after it
ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```" in page.read_text()]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
FIRST_CELL = """
%reset -f
import sys
sys.path[:0] = [{root!r}]
from tests.docs.shrinking import Shrinker
shrinker = {shrinker!r}
get_ipython().ast_transformers = [shrinker]
"""


@pytest.fixture(scope="module")
def shrinker(tmp_path_factory):
    return Shrinker(*(stand_ins.save_model(tmp_path_factory.mktemp("narrow"), seed) for seed in (0, 1)))


@pytest.fixture
def names(shrinker, monkeypatch, tmp_path):
    """Those that the examples start with. They run in a folder with the files that they name."""
    monkeypatch.chdir(tmp_path)
    return stand_ins.write_files() | {"shrinker": shrinker}


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    """In place of OpenAI's and the reader's own."""
    with HelperServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield server.url


@pytest.mark.bridge
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@patch("lm_eval.simple_evaluate", Mock())  # it would download a task; its own test gives it a local one
@patch.dict(ANALYSES)  # the manual defines an analysis, which later tests must not see
@patch.dict(RESULTS)
def test_each_pages_code_runs_from_top_to_bottom(page, shrinker, names, endpoint):
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        block = block.replace('data make "', 'data make --helper small --helper-url http://127.0.0.1:1/v1 "')
        block = re.sub(r"http://127\.0\.0\.1:\d+/v1", endpoint, shrinker.shallow(block))
        if language == "python":
            exec(compile(shrinker.visit(ast.parse(block)), page.name, "exec"), names)
        elif language in ("sh", "bash"):  # lines that install or start other programs are CI's, or the reader's
            for line in re.findall(r"(?:^|bin/)isv-lens (.*)", block.replace("\\\n", " "), re.MULTILINE):
                assert not cli.app(shrinker.command(line), standalone_mode=False)
        elif language == "json":
            assert isv.load_rows([json.loads(line) for line in block.splitlines()])
        else:
            assert language in ("text", "toml")


@pytest.mark.parametrize(
    "on_hooks", [pytest.param(False, marks=pytest.mark.bridge), pytest.param(True, marks=pytest.mark.hooked)]
)
def test_each_notebook_runs_in_a_kernel(on_hooks, shrinker, names):
    """They share one, since importing takes longer than running them. Each starts with no names."""
    first, joined = FIRST_CELL.format(root=str(ROOT), shrinker=shrinker), nbformat.v4.new_notebook()
    for path in (path for path in NOTEBOOKS if ("hooks" in path.stem) == on_hooks):
        code = [shrinker.shallow(cell.source) for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        joined.cells += map(nbformat.v4.new_code_cell, [first, *code])
    NotebookClient(joined).execute()
    assert joined.cells[-1].outputs


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_notebook_holds_its_outputs_and_no_path(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(bool(cell.outputs) for cell in cells) >= len(cells) - 1
    assert not re.search(r"[\s\"'(]/(?:home|root|tmp|usr|Users)/", path.read_text())


@pytest.mark.bridge
def test_the_site_builds_with_its_generated_reference(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "-q", "-f", ROOT / ".mkdocs.yml", "-d", tmp_path], check=True
    )
    page = (tmp_path / "reference" / "index.html").read_text()
    assert all(name in page for name in ("spoof_scores", "--top-k"))
