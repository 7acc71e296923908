"""The judge under a rate limit."""

import json
import threading
from email.utils import formatdate
from time import monotonic, time

import pytest

import isv_lens as isv
from tests.scoring.test_judge import _no_account, make, score, server  # noqa: F401
from tests.support.judge_server import error, reply

# ruff: noqa: F811


class TokensPerMinute:
    """Counts a call's prompt and its cap on the reply. The clock moves by a tenth of a second with each refusal."""

    def __init__(self, limit, left):
        self.limit, self.left, self.refused, self.lock = limit, left, 0, threading.Lock()

    def __call__(self, call):
        cost = len(json.dumps(call.body["messages"])) / 4 + call.body["max_completion_tokens"]
        with self.lock:
            if cost <= self.left:
                self.left -= cost
                return None
            self.left, self.refused = self.left + self.limit / 600, self.refused + 1
            return error(429, "Rate limit reached.", code="rate_limit_exceeded")


def limited(seconds):
    return error(429, "Slow down.")._replace(headers=(("Retry-After", str(seconds)),))


def caps(server):
    return [call.body["max_completion_tokens"] for call in server.calls]


def test_a_minutes_tokens_are_not_used_up_by_reserving_them(make, server):
    server.admit = TokensPerMinute(200_000, left=200_000)
    assert score(make(cache=None, log=None), ["ok"] * 120).values.tolist() == [3] * 120
    assert server.admit.refused == 0


def test_a_rate_limit_loses_no_grade(make, server):
    server.admit = TokensPerMinute(200_000, left=3000)
    judge = make(retries=0, max_failed=0)
    assert (score(judge, ["ok"] * 24).values.tolist(), judge.calls) == ([3] * 24, 25)
    assert server.admit.refused > 24


def test_the_cap_grows_on_a_cut_off_and_stays_where_replies_fit(make, server):
    server.admit = lambda call: reply("{", "length") if call.body["max_completion_tokens"] < 1000 else None
    server.script = [error(400, "Could not finish, because the output limit was reached.")]
    assert score(make(), ["ok"]).values.tolist() == [3]
    assert caps(server) == [256, 512, 1024, 1024]


def test_a_reply_that_never_ends_does_not_raise_the_cap_for_others(make, server):
    server.admit = lambda call: reply("{", "length") if call.record["answer"] == "bad" else None
    assert score(make(concurrency=1, max_failed=0.5), ["bad", "ok"]).details["failed"] == 1
    assert caps(server) == [256, 256, 512, 1024, 2048, 256]


def test_all_threads_wait_as_long_as_one_is_told_to(make, server, monkeypatch):
    from isv_lens.scoring.remote.waiting import RateLimit

    told, hit = threading.Event(), RateLimit.hit
    monkeypatch.setattr(RateLimit, "hit", lambda *args: (hit(*args), told.set())[0])
    judge, arrivals, both = make(concurrency=2), [], threading.Barrier(2, timeout=30)
    judge.check()

    def admit(_):
        arrivals.append(monotonic())
        if len(arrivals) > 2:
            return None
        if both.wait():
            return limited(0.3)
        told.wait(30)  # so that the refusal is back first
        return None

    server.admit = admit
    assert score(judge, ["ok"] * 4).values.tolist() == [3] * 4
    assert min(arrivals[2:]) - arrivals[1] >= 0.3


@pytest.mark.parametrize("asked", [3600, formatdate(time() + 86400, usegmt=True)], ids=["seconds", "date"])
def test_a_wait_that_is_too_long_stops_the_run_at_once(make, server, asked):
    server.script = [limited(asked)]
    with pytest.raises(isv.IsvLensError, match="does not lift within 10 minutes"):
        make().check()
    assert len(server.calls) == 1


def test_a_limit_that_never_lifts_stops_the_run_and_keeps_its_grades(make, server, monkeypatch):
    judge = make(concurrency=1, max_failed=0.9)
    server.admit = lambda call: limited(0) if call.record["answer"] == "bad" else None
    monkeypatch.setattr("isv_lens.scoring.remote.waiting.PATIENCE", 0.1)
    with pytest.raises(isv.IsvLensError, match=r"Slow down.*does not lift"):
        score(judge, ["ok", "bad"])
    calls = judge.calls
    assert (score(judge, ["ok"]).values.tolist(), judge.calls) == ([3], calls)


def test_a_spent_quota_ends_the_wait_of_other_threads(make, server):
    judge, both = make(concurrency=2), threading.Barrier(2, timeout=30)
    judge.check()
    server.admit = lambda _: limited(500) if both.wait() else error(429, "Out of credit.", type="insufficient_quota")
    with pytest.raises(isv.IsvLensError, match="Out of credit"):
        score(judge, ["ok"] * 4)
    assert len(server.calls) == 3
