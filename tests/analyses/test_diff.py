import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import isv_lens as isv
from isv_lens.analyses.diff import candidate, samples
from isv_lens.analyses.diff.heads import Heads, head_changes
from isv_lens.core.errors import DataError, InputError, MismatchError, StorageError
from tests.support import constructed, tiny
from tests.support.plain import Plain
from tests.support.similarity import measures

MEASURES = ["cka", "svcca", "pwcca"]
TEXTS = [f"{row['question']} {row[side]}" for row in tiny.rows()[:6] for side in ("positive", "negative")]


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Another depth, width, architecture and tokenizer."""
    folder = tmp_path_factory.mktemp("stranger")
    config = hf.GPT2Config(vocab_size=tiny.VOCAB, n_embd=24, n_layer=2, n_head=2, bos_token_id=2, eos_token_id=2)
    tiny.random_model(config).save_pretrained(folder)
    other_texts = [row["negative"] for row in tiny.rows()[100:]]
    tiny.make_tokenizer(None, "<eos>").train_new_from_iterator([other_texts], 400).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def negated(known, tmp_path_factory):
    return constructed.save_negated(known, tmp_path_factory.mktemp("negated"), constructed.INVERTED)


@pytest.fixture(scope="module")
def flip(known, negated):
    return isv.diff(known, negated, constructed.concept(), max_samples=200)


def plain_residuals(folder):
    """Each block's output after each beginning of a text, found by decoding and not by offsets."""
    plain, found, seen = Plain(folder), {}, []
    decoder = plain.model.base_model
    for block in decoder.h if hasattr(decoder, "h") else decoder.layers:
        block.register_forward_hook(lambda _, args, output: seen.append(output[0]))
    for text in TEXTS:
        ids = plain.tokenizer.encode(text, add_special_tokens=False)
        seen.clear()
        plain.run([plain.tokenizer.bos_token_id, *ids])
        found |= {plain.tokenizer.decode(ids[:n]): torch.stack(seen)[:, n] for n in range(2, len(ids) + 1)}
    return found


@pytest.mark.parametrize("batch_tokens", [None, 50])
def test_two_unlike_models_match_a_plain_computation(case, stranger, batch_tokens):
    found = isv.diff(case.model, stranger, texts=TEXTS, batch_tokens=batch_tokens)
    first, second = plain_residuals(case.folder), plain_residuals(stranger)
    shared = sorted(first.keys() & second.keys())
    assert found.n_samples == len(shared) < min(len(first), len(second))
    assert found.heads is None
    assert found.layers["other_layer"].tolist() == [0, 0, 1, 1]
    x, y = (torch.stack([side[text] for text in shared], dim=1) for side in (first, second))
    expected = [measures(x[layer], y[layer // 2]) for layer in range(4)]
    np.testing.assert_allclose(found.to_frame()[MEASURES], expected, atol=1e-4)
    assert found.plot().layout.xaxis.ticktext == ("0 (0)", "1 (0)", "2 (1)", "3 (1)")
    with pytest.raises(InputError, match="no heads"):
        found.plot("heads")


def test_a_model_equals_itself_in_memory_and_by_name(case):
    found = isv.diff(case.model, case.folder, case.concept, max_samples=200, min_auc=0.4)
    np.testing.assert_allclose(found.layers[MEASURES], 1, atol=1e-6)
    np.testing.assert_allclose(found.heads["cosine"], 1, atol=1e-6)
    np.testing.assert_allclose(found.heads.query("layer < 3")[["auc_change", "spoof_change"]], 0, atol=1e-5)
    assert (found.n_samples, found.flipped) == (200, ())
    np.testing.assert_array_equal(found.heads["auc"], case.vectors.auc.flatten())


def test_bf16_is_close_to_fp32(case):
    found = isv.diff(case.model, case.folder, texts=TEXTS, dtype="bfloat16", compare_heads=False)
    assert found.other.dtype == "bfloat16"
    assert found.layers["cka"].between(0.98, 1, inclusive="left").all()


def test_a_few_massive_activations_do_not_decide_the_result(tmp_path):
    def llama(seed, size):
        model = tiny.random_model(hf.LlamaConfig(**tiny.SIZES), seed)
        model.model.embed_tokens.weight.data[tiny.make_tokenizer().convert_tokens_to_ids("?"), 0] = size
        return tiny.save(model, tmp_path / f"{seed}-{size}")

    found = isv.diff(llama(0, 1e4), llama(1, 1e4), texts=TEXTS, compare_heads=False)
    assert found.n_massive == 6
    assert found.layers["cka"].max() < 0.8  # with those six, it would be 1


def test_a_head_whose_output_is_negated_has_flipped(flip, known):
    assert flip.flipped == (constructed.INVERTED,)
    row = flip.to_frame("heads").iloc[0]
    assert (row.verdict, row.other_verdict, row.auc_change) == ("inverted", "regular", 0)
    assert row.cosine == pytest.approx(1)
    model, concept = isv.load_model(known), constructed.concept()
    response = isv.RepresentationResponse(model, isv.fit_vectors(model, concept), concept.validation)
    assert row.spoof == pytest.approx(response.spoof_scores("0.1", "gradient")["0.1"].spoof)
    assert "flipped on concept (gradient: the small-alpha limit): 0.1" in repr(flip)


def test_a_flip_needs_two_sure_signs_and_a_head_that_detects_the_concept():
    def heads(mu, **columns):
        frame = pd.DataFrame({"layer": 0, "head": range(3), **columns})
        return Heads(torch.tensor([mu]), (), frame)

    first = heads([[1.0, 0.0]] * 3, auc=0.9, spoof=-1.0, verdict="inverted")
    verdicts = ["regular", "uncertain", "regular"]
    second = heads([[0.0, 1.0], [-2.0, 0.0], [3.0, 4.0]], auc=[1, 0.9, 0.6], spoof=2.0, verdict=verdicts)
    changes = head_changes(first, second, 0.85)
    assert changes["flipped"].tolist() == [True, False, False]
    expected = [[0.1, 0, 3], [0, -1, 3], [-0.3, 0.6, 3]]
    np.testing.assert_allclose(changes[["auc_change", "cosine", "spoof_change"]], expected)


def test_both_checkpoints_score_the_same_chosen_heads(known, negated):
    found = isv.diff(known, negated, constructed.concept(), max_samples=50, method="fast", heads="0.1,1.0")
    assert found.heads["verdict"].tolist() == ["not scored", "inverted", "undefined", "not scored"]
    assert found.heads["other_verdict"].tolist() == ["not scored", "regular", "undefined", "not scored"]


def test_checkpoints_that_detect_nothing_still_get_their_table(case):
    found = isv.diff(case.model, case.model, case.concept, max_samples=70, min_auc=1.0, method="fast")
    assert found.heads["spoof"].isna().all()
    assert found.heads["cosine"].notna().all()
    assert found.plot("heads").data


def test_the_result_is_saved_shown_and_drawn(flip, tmp_path):
    loaded = isv.Diff.load(flip.save(tmp_path / "diff"))
    assert (loaded.settings, loaded.other, repr(loaded)) == (flip.settings, flip.other, repr(flip))
    for part in ("layers", "heads"):
        pd.testing.assert_frame_equal(loaded.to_frame(part), flip.to_frame(part))
    lines = flip.plot().data
    np.testing.assert_array_equal([lines[0].y, lines[5].y], flip.layers[["cka", "pwcca_chance"]].T)
    (marked,) = flip.plot("heads").select_traces({"name": "turned regular (1)", "xaxis": "x3"})
    assert marked.x[0] < 0 < marked.y[0]
    named = replace(flip, model=flip.model.model_copy(update={"name": "<i>a"}))
    assert all("<i>" not in text for text in (named._repr_html_(), str(named.plot()), str(named.plot("heads"))))


def test_one_model_is_in_memory_at_a_time_and_no_file_is_left(case, monkeypatch, tmp_path):
    load, weights = candidate.load_planned, []

    def watched(*arguments):
        assert not any(weight() is not None for weight in weights)
        model = load(*arguments)
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        return model

    monkeypatch.setattr(candidate, "load_planned", watched)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    isv.diff(case.folder, case.folder, case.concept, max_samples=70, min_auc=0.4)
    assert weights
    assert not any(weight() is not None for weight in weights)
    assert not list(filter(Path.is_file, tmp_path.rglob("*")))


def test_bad_input_is_refused_before_any_weights_are_loaded(case, stranger, monkeypatch):
    monkeypatch.setattr(candidate, "load_planned", lambda *_: pytest.fail("loaded"))
    for other, options, error, message in (
        (stranger, {"texts": TEXTS[:1] * 50}, DataError, "Widths of 32 and 24 need at least 60 samples"),
        (stranger, {"max_samples": 59}, InputError, "at least 60 samples"),
        (stranger, {"texts": "one text"}, InputError, "not one string"),
        (stranger, {"heads": "0.1"}, MismatchError, "one architecture"),
        (case.folder, {"heads": "9.0"}, InputError, "out of range"),
        (case.folder, {"max_questions": 3}, DataError, "at least 8"),
        (case.folder, {"template_args": {"mood": 1}}, InputError, "no argument 'mood'"),
        (case.folder, {"compare_heads": False, "top_k": 3}, InputError, "turned off"),
        (case.folder, {"method": "slow"}, InputError, "method must be"),
        (case.folder, {"method": "sign"}, InputError, "method must be"),
    ):
        with pytest.raises(error, match=message):
            isv.diff(case.folder, other, case.concept, **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match="TMPDIR"):
        isv.diff(case.folder, stranger)


@pytest.fixture(scope="module")
def pair(cases, stranger):
    return [candidate.Candidate.of(folder, None, None) for folder in (cases("gemma3").folder, stranger)]


@given(st.lists(st.text("ab é日🙂\n.", max_size=12).map(lambda text: f"Will {text}<eos> be"), max_size=4))
def test_both_models_have_read_the_same_characters_at_each_sample(pair, texts):
    views = samples.choose_samples(texts + TEXTS[:4], pair, None, 0)
    first, second = (
        [
            model.tokenizer.decode(text.tokens[1 : position + 1])
            for text, positions in zip(view.texts, view.positions, strict=True)
            for position in positions
        ]
        for model, view in zip(pair, views, strict=True)
    )
    assert first == second
    assert len(set(first)) == len(first)
    assert all(any(text.startswith(start) for text in texts + TEXTS) for start in first)
    assert all(tiny.EOS not in text.tokens[1:] for view in views for text in view.texts)


def test_a_long_text_is_read_as_far_as_both_contexts_reach(pair):
    first, _ = samples.choose_samples([" ".join(TEXTS * 3)], pair, None, 0)
    assert 240 < len(first.texts[0].tokens) <= 256


def test_the_default_concept_is_enough_for_the_papers_widest_model(pair):
    # A word or a mark is the coarsest token that a real tokenizer has.
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    wide = replace(pair[0], width=5120, tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=words))
    assert len(samples.choose_samples(samples.concept_texts(isv.load_concept()), [wide, wide], None, 0)[0]) > 12_000
