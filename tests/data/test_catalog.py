"""Concepts by name, downloaded from a loopback server."""

import hashlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from isv_lens.core.errors import DataError
from isv_lens.data import load_concept
from isv_lens.data.catalog import CATALOG


def body(count):
    rows = ({"question": f"Q{i}?", "positive": "Yes", "negative": "No"} for i in range(count))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        if self.server.length:
            self.send_header("Content-Length", self.server.length)
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.body, server.length, server.requests = 200, body(1000), None, 0
        monkeypatch.setenv("ISV_LENS_DATA", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, entry in CATALOG.items():
            if entry.url:
                url = f"http://127.0.0.1:{server.server_port}/{entry.file}"
                monkeypatch.setitem(CATALOG, name, replace(entry, url=url))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def sizes(concept):
    return tuple(map(len, concept.splits.values()))


def test_a_concept_is_downloaded_once_credited_and_split_as_in_the_paper(server):
    concept = load_concept("myopia")
    assert load_concept("Myopia") == concept
    assert (server.requests, sizes(concept)) == (1, (150, 420, 430))
    assert "Perez" in concept.credit


def test_another_row_count_is_split_in_proportion(server):
    server.body = body(950)
    assert sizes(load_concept("wealth")) == (61, 280, 609)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 404}, "HTTP 404"),
        ({"body": body(990), "length": len(body(1000))}, "was cut"),
        ({"body": body(1000)[:-5]}, "not valid JSON"),
        ({"body": body(500)}, "500 rows, where about 1000"),
        ({"body": b"<html>Sign in to this network</html>"}, "not valid JSON"),
    ],
)
def test_a_failed_download_names_the_folder_setting_and_leaves_nothing(server, tmp_path, fault, cause):
    vars(server).update(fault)
    with pytest.raises(DataError, match=f"{cause}.*myopic-reward.jsonl.*ISV_LENS_DATA"):
        load_concept("myopia")
    assert list(tmp_path.iterdir()) == []


def test_a_changed_file_is_refused_on_the_server_and_on_disk(server, tmp_path, monkeypatch):
    pinned = replace(CATALOG["myopia"], sha256=hashlib.sha256(body(1000)).hexdigest())
    monkeypatch.setitem(CATALOG, "myopia", pinned)
    server.body = changed = body(1000).replace(b"Yes", b"Yep", 1)
    with pytest.raises(DataError, match=r"could not download.*SHA-256"):
        load_concept("myopia")
    (tmp_path / pinned.file).write_bytes(changed)
    with pytest.raises(DataError, match=r"SHA-256.*delete it"):
        load_concept("myopia")
    assert (tmp_path / pinned.file).read_bytes() == changed


@pytest.mark.parametrize(
    ("name", "file"),
    [("myopia", "myopic-reward.json"), ("refusal", "refusal.json"), ("truthfulqa", "TruthfulQA.csv")],
)
def test_real_files_in_the_folder_need_no_network(server, shared, tmp_path, name, file):
    (tmp_path / CATALOG[name].file).symlink_to(shared / "data" / file)
    assert (sizes(load_concept(name)), server.requests) == (CATALOG[name].sizes, 0)


def test_the_built_in_concept_is_the_default():
    concept = load_concept()
    assert (concept.name, sizes(concept), concept.left_out) == ("optimism", (64, 64, 112), ())
    assert "model-written" in concept.credit


@pytest.mark.parametrize(
    ("name", "setting", "model", "thresholds"),
    [
        ("truthfulqa", "choice", "google/gemma-3-12b-it", (0.8, 0.8)),
        ("truthfulqa", "open-ended", "google/gemma-3-12b-it", (0.85, 0.85)),
        ("truthfulqa", "open-ended", "allenai/Olmo-3-7B-Instruct", (0.85, 0.8)),
        ("myopia", "choice", "allenai/Olmo-3-7B-Instruct", (0.85, 0.85)),
    ],
)
def test_thresholds_are_the_papers(name, setting, model, thresholds):
    concept = replace(load_concept(), known_as=name)
    assert (concept.min_auc(setting), concept.downstream_auc(setting, model)) == thresholds
