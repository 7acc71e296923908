"""On a real cluster of two nodes, on loopback."""

import os
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.run.cluster import largest_share, nothing_beyond_loopback, private_environment
from tests.support import killing
from tests.support.case import MIN_AUC
from tests.support.judge_server import JudgeServer


@pytest.fixture
def cluster():
    with patch.dict(os.environ, private_environment()):
        from ray.cluster_utils import Cluster

        with nothing_beyond_loopback():
            nodes = Cluster()
            for _ in range(2):
                nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
            yield nodes  # or a Ray that was imported earlier would look for them at this machine's public address
        nodes.shutdown()


def test_results_equal_one_processs_also_when_a_worker_and_then_a_node_die(cluster, cases):
    case = cases("llama")
    model, vectors, concept, heads = case.model, case.vectors, case.concept, case.vectors.shape.all_heads()[:12]
    mining = {"alphas": [-2, -1, 1, 2], "min_auc": 0, "downstream_auc": MIN_AUC, "min_effect": 0, "n_selected": 1}
    expected = case.response().spoof_scores(heads, stability=True)

    def disturbed(workers, disturb):
        response = case.response(workers=workers)
        sweep = response.sweep(heads, stability=True)
        found = [next(sweep)]
        disturb()
        pd.testing.assert_frame_equal(response.collect([*found, *sweep], "fast").to_frame(), expected.to_frame())

    def fail(context, unit):
        raise DataError("as it was raised")

    with JudgeServer() as server, isv.ray_workers(model, address=cluster.address) as workers:
        judge = isv.Judge("optimism", base_url=server.url, cache=None, max_new_tokens=4)
        search = {"ks": [2], "alphas": [1, 2], "goals": ["promote"], "scores": expected, "scorer": judge}
        search["ranking"] = -vectors.auc.new_tensor(range(4))[:, None].expand(4, 4)
        for function, options in ((isv.mine, mining | {"heads": heads[:3]}), (isv.search_iti, search)):
            here, there = (function(model, vectors, concept, **options, **own) for own in ({}, {"workers": workers}))
            pd.testing.assert_frame_equal(there.to_frame(), here.to_frame())
        with pytest.raises(DataError, match=r"^as it was raised$"):
            list(workers.map(vectors, fail, [0]))
        with pytest.raises(MismatchError, match="another model"):
            case.response(case.load(), workers=workers).spoof_scores(heads)

        pids = {pid for _, pid in workers.map(vectors, lambda *_: os.getpid(), range(2))}
        assert len(pids - {os.getpid()}) == 2
        disturbed(workers, psutil.Process(pids.pop()).kill)
        disturbed(workers, lambda: cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False))
    with pytest.raises(InputError, match="have stopped"):
        case.response(workers=workers).spoof_scores(heads)


def test_the_commands_own_ray_listens_on_loopback_alone_and_gives_the_same_table(run, cases, monkeypatch):
    from isv_lens.run.ray_workers import RayWorkers

    seen, close = [], RayWorkers.close

    def look(self):
        seen.extend((own.cmdline(), own.net_connections()) for own in psutil.Process().children(recursive=True))
        close(self)

    monkeypatch.setattr(RayWorkers, "close", look)
    line = killing.arguments("spoof", cases("llama").folder)
    assert run(*line, "--out", "here").code == run(*line, "--workers", 1, "--out", "there").code == 0
    pd.testing.assert_frame_equal(pd.read_csv("there/spoof.csv"), pd.read_csv("here/spoof.csv"), rtol=1e-4)
    addresses = {end.ip for _, own in seen for link in own for end in (link.laddr, link.raddr) if end}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any(part.endswith("dashboard.py") for words, _ in seen for part in words)


@given(st.lists(st.integers(1, 16), min_size=1, max_size=4), st.integers(1, 40))
def test_every_worker_gets_a_share_and_no_larger_whole_one_would_fit(sizes, n):
    share = largest_share(sizes, n)
    assert sum(int(size / share + 1e-9) for size in sizes) >= n > sum(size // (int(share) + 1) for size in sizes)
