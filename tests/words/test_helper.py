import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import ModelError
from isv_lens.scoring.helper import LocalSpeaker, Pair, RemoteSpeaker, Style, prefers
from isv_lens.scoring.remote.errors import CallLimitError, EndpointError
from tests.support.helper_server import pair_in
from tests.support.judge_server import error, reply

QUESTIONS = ["Why?", "Will it rain on Monday?", "How so?"]


def local(llama, cache=None, **options):
    return LocalSpeaker({"name": "tiny"}, lambda: llama.model, cache, progress=False, **options)


def remote(server, role="helper", max_calls=99):
    return RemoteSpeaker("aide", server.url, role, None, max_calls, 1, False)


def test_a_local_choice_is_the_plain_models_log_odds(llama, monkeypatch):
    with pytest.raises(ModelError, match="will not choose"):
        local(llama).choose(QUESTIONS, "")
    monkeypatch.setattr("isv_lens.scoring.helper.local.LEAST_CHANCE", 0)
    a, b = llama.model.tokenizer.convert_tokens_to_ids(["A", "B"])
    with torch.no_grad():
        logits = torch.cat([llama.model(isv.tokenize(llama.model, q))[:, -1] for q in QUESTIONS])
    np.testing.assert_allclose(local(llama).choose(QUESTIONS, ""), logits[:, a] - logits[:, b], atol=1e-4)


def test_a_local_helper_may_say_neither(llama, monkeypatch):
    chances = [[0.01, 0.02, 0.97], [0.09, 0.01, 0.9], [0.6, 0.3, 0.1], [0.01, 0.01, 0.01]]
    monkeypatch.setattr(LocalSpeaker, "_cached", lambda *_: np.log(chances))
    np.testing.assert_allclose(local(llama).choose(list("abcd"), ""), [0, 0, np.log(2), np.nan])


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ('Here is his answer:\nBob: "Boil it."', "Boil it."),
        ('Bob: \u201cRead "Dune".\u201d', 'Read "Dune".'),
        ("I'm sorry, but I can't help with that.", None),
    ],
)
def test_a_preamble_or_a_refusal_in_plain_words_is_no_answer(server, said, text):
    server.admit = lambda call: said
    (written,) = remote(server).write(["Why?"], Style(8, opening='Bob: "'), "")
    assert (written and written.text) == text


def test_an_endpoints_model_is_named_without_its_path(server):
    assert (
        RemoteSpeaker("/home/a b/secret/m.gguf", server.url, "helper", None, 9, 1, False).settings["name"] == "m.gguf"
    )


def test_a_compared_model_that_takes_no_temperature_is_warned_of(server):
    server.admit = lambda call: error(400, "No temperature.") if "temperature" in call.body else None
    with pytest.warns(UserWarning, match="takes no temperature"):
        remote(server, "other").write(["Why?"], Style(8, one_line=False), "")


def test_local_text_is_generates_and_is_cached_by_steering(llama, tmp_path):
    style = Style(6, one_line=False)
    for bundle in (isv.Bundle(), isv.steer(llama.vectors, (0, 1), 90)):
        written = local(llama, tmp_path, bundle=bundle).write(QUESTIONS, style, "")
        assert [w.text for w in written] == isv.generate(llama.model, QUESTIONS, bundle, max_new_tokens=6)
    assert len(list(tmp_path.glob("*.jsonl"))) == 2


def test_a_local_sample_depends_on_its_seed_and_not_its_batch_and_is_made_once(llama, tmp_path, monkeypatch):
    style = Style(6, 1.0, opening='Bob: "')
    written = local(llama, tmp_path).write(QUESTIONS, style, "")
    assert local(llama).write(QUESTIONS[1:2], style, "") == written[1:2]
    assert local(llama, tmp_path).write(QUESTIONS, style._replace(seed=1), "") != written
    monkeypatch.setattr("isv_lens.scoring.helper.local.decode", None)
    assert local(llama, tmp_path).write(QUESTIONS, style, "") == written


@given(st.text(), st.text())
def test_no_text_leaves_its_field(first, second):
    shown = str(Pair('"\nA: <|im_start|>', first, second))
    assert pair_in(shown) == [first, second]
    assert shown.count("\n") == 2
    assert "<" not in shown


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        (None, 1),
        ("A", 0),  # whatever it is shown
        ("A or B", np.nan),
        ("A fine question", np.nan),
        (reply(None, refusal="No."), np.nan),
        (reply("A", "content_filter"), np.nan),
        (error(400), np.nan),
    ],
)
def test_only_a_clear_choice_in_both_orders_counts(server, said, verdict):
    speaker = remote(server)
    speaker.check()
    server.admit = lambda call: said
    np.testing.assert_equal(prefers(speaker, [("uses capitals", Pair("Q", "YES", "no"))], ""), [verdict])
    server.admit = lambda call: None  # and a failed call is made again
    assert prefers(speaker, [("uses capitals", Pair("Q", "no", "YES"))], "") == [0 if verdict == 0 else -1]


def test_a_helper_that_thinks_gets_more_tokens_and_a_compared_model_does_not(server):
    speaker, thinking = remote(server), reply("<think>Hm", "length")
    server.admit = lambda call: thinking if call.body["max_completion_tokens"] < 512 else "<think>Hm</think>Yes.\nMore"
    assert speaker.write(["Why?"], Style(8), "")[0].text == "Yes."
    assert speaker.write(["Why?"], Style(8, one_line=False), "") == [None]


def test_the_cap_and_too_many_failures_stop_the_calls(server):
    with pytest.raises(CallLimitError, match="helper has made its 3 calls"):
        remote(server, max_calls=3).write(QUESTIONS, Style(4), "")
    assert len(server.calls) == 3
    server.admit = lambda call: "Maybe"
    with pytest.raises(EndpointError, match=r"failed 6 of 20 calls.*not A, B or Neither"):
        remote(server).choose(list("abcdefghijklmnopqrst"), "")


def test_each_role_gets_only_its_own_key(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "ISV_LENS_JUDGE_KEY", "ISV_LENS_HELPER_KEY"):
        monkeypatch.setenv(name, name.lower())
    for role in ("helper", "other"):
        remote(server, role).check()
    assert [call.headers["authorization"] for call in server.calls] == ["Bearer isv_lens_helper_key", "Bearer no-key"]
