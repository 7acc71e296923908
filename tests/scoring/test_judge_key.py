"""The judge's key goes to its own endpoint, and nowhere else."""

import traceback

import pytest

from isv_lens.core.errors import InputError
from isv_lens.scoring.judge import Judge, JudgeError
from isv_lens.scoring.remote.endpoint import Endpoint
from tests.scoring.test_judge import _no_account, make, on, score, server  # noqa: F401

# ruff: noqa: F811
from tests.support.judge_server import error

KEY = "sk-secret-0123456789"


@pytest.mark.parametrize("status", [400, 401, 403, 500])
def test_the_key_reaches_no_file_log_or_traceback(make, server, tmp_path, caplog, status):
    caplog.set_level("DEBUG")
    server.grade, judge = on(bad=error(status, f"Bad header: Bearer {KEY}")), make(api_key=KEY, retries=0)
    with pytest.raises(JudgeError) as caught:
        score(judge, ["ok", "bad"])
    assert server.calls[-1].headers["authorization"] == f"Bearer {KEY}"
    assert caught.value.__context__ is None
    files = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    assert KEY not in str([files, traceback.format_exception(caught.value), caplog.text, judge, judge.settings])


def test_a_key_that_cannot_be_sent_is_not_quoted(make):
    with pytest.raises(JudgeError, match=r"^The judge's key holds a space or an odd character\. Check \w+\.$"):
        make(api_key=f"{KEY}\nmore").check()


@pytest.mark.parametrize("own", ["", "local-key"])
def test_the_openai_account_is_not_sent_elsewhere(server, monkeypatch, own):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}\nX-Token: {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("ISV_LENS_JUDGE_KEY", own)
    Judge("optimism", cache=None).check()
    assert KEY not in str(server.calls)
    assert server.calls[0].headers["authorization"] == f"Bearer {own or 'no-key'}"


def test_openai_needs_its_own_key(monkeypatch):
    """Only `connect` is tried, which sends nothing."""
    monkeypatch.setenv("ISV_LENS_JUDGE_KEY", "local-key")
    with pytest.raises(JudgeError, match="set OPENAI_API_KEY"):
        Endpoint.find(None, None).connect(1)
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    assert Endpoint.find(None, None).connect(1).api_key == KEY


@pytest.mark.parametrize("form", ["http://me:{key}@{host}", "http://{host}?key={key}", "{host}", "http://[{key}", ""])
def test_a_url_with_a_secret_or_no_scheme_is_refused_unquoted(make, server, form):
    with pytest.raises(InputError, match="judge's URL") as caught:
        make(base_url=form.format(key=KEY, host=server.url.removeprefix("http://")))
    assert KEY not in "".join(traceback.format_exception(caught.value))
