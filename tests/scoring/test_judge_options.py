import inspect
import shlex

import pytest
import typer
from typer.testing import CliRunner

import isv_lens as isv
from isv_lens.analyses.options import JudgeOptions
from isv_lens.cli.flags import with_flags
from isv_lens.core.errors import InputError
from isv_lens.scoring.judge import Judge
from tests.support.case import small_concept
from tests.support.judge_server import JudgeServer


@pytest.fixture
def url():
    with JudgeServer() as server:
        yield server.url


def command(found):
    def keep(options: JudgeOptions):
        found.append(options)

    app = typer.Typer()
    app.command()(with_flags(keep, options=JudgeOptions))
    return app


def parse(line):
    CliRunner().invoke(command(found := []), shlex.split(line), catch_exceptions=False)
    return found[0]


def test_each_option_reaches_the_judge(url, tmp_path):
    options = parse(
        f"--judge-model small --judge-url {url} --rubric truthfulqa --max-calls 7 --judge-concurrency 3 "
        f"--judge-cache '{tmp_path}' --judge-tokens 9"
    )
    judge = options.judge(isv.load_concept("optimism"), None)
    assert judge.settings == Judge("truthfulqa", model="small", base_url=url, max_new_tokens=9).settings
    assert (judge.max_calls, judge._grader.concurrency, judge._grader.cache) == (7, 3, tmp_path)
    assert parse("").changed(JudgeOptions) == {}


def test_the_rubric_is_the_named_concepts_or_must_be_given(url):
    options = JudgeOptions(judge_url=url)
    assert options.judge(isv.load_concept("optimism"), None).rubric == Judge("optimism", base_url=url).rubric
    with pytest.raises(InputError, match="Give --rubric"):
        options.judge(small_concept(), None)


def test_the_help_shows_the_judges_defaults():
    shown = {option.name: option.help for option in typer.main.get_command(command([])).params}
    pairs = {
        "judge_model": "model",
        "max_calls": "max_calls",
        "judge_concurrency": "concurrency",
        "judge_tokens": "max_new_tokens",
    }
    for option, parameter in pairs.items():
        assert shown[option].endswith(f"Default: {inspect.signature(Judge).parameters[parameter].default}.")
