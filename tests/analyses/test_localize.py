import numpy as np
import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.localize.encoding import encode_pairs
from isv_lens.core import stats
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.data.pairs import concept_sides, load_pairs
from isv_lens.engine import Patcher
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.support import ioi, plain_patching

ANSWERS = {"answer": "yes indeed", "foil": "no"}
# Each sign is one token, so that these have one length.
PAIRS = [
    {"clean": f"Is {a} the one? Say", "corrupted": f"Is {b} the one? Say", **ANSWERS} for a, b in ("#%", "&%", "@~")
]
UNEVEN = {"clean": "Is ### the one? Say", "corrupted": "Is % the one? Say", **ANSWERS}
FACTS = [
    {"clean": f"The town of {name} lies in", "subject": name, "answer": "the hills"} for name in ("Quiz", "Zürich")
]


def raw(case, text):
    bos = case.plain.tokenizer.bos_token_id
    return [bos] * (case.name != "qwen2") + case.plain.tokenizer.encode(text, add_special_tokens=False)


def effect(found, **place):
    (value,) = found.table.loc[(found.table[list(place)] == pd.Series(place)).all(axis=1), "effect"]
    return value


def raw_effects(case, pairs, site, where):
    encode = case.plain.tokenizer.encode
    answers = [(encode(" yes indeed", add_special_tokens=False), 1), (encode(" no", add_special_tokens=False), -1)]
    prompts = [(raw(case, pair["clean"]), raw(case, pair["corrupted"])) for pair in pairs]
    return [plain_patching.effect(case.plain, *both, answers, site, where) for both in prompts]


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "qwen2"])
def test_raw_text_is_patched_as_on_plain_hugging_face(cases, name):
    case = cases(name)
    found = isv.localize(case.model, PAIRS, heads="1.2", positions="all,ending,changed,-1")
    n, ending = len(raw(case, PAIRS[0]["clean"])), len(case.plain.tokenizer.tokenize(" the one? Say"))
    spans = {"all": range(-n, 9), "ending": range(-ending, 9), "changed": [-ending - 1], "last": [-1]}
    for row, (position, where) in zip(found.table.itertuples(), spans.items(), strict=True):
        values = raw_effects(case, PAIRS, ("head", 1, 2), where)
        assert (row.position, row.effect) == (position, pytest.approx(np.mean(values), abs=2e-5))
        assert (row.ci_low, row.ci_high) == pytest.approx(stats.mean_interval(np.array(values), range(3))[1:], abs=1e-3)


def test_chats_of_two_lengths_are_aligned_at_their_ends(case):
    found = isv.localize(case.model, [UNEVEN], chat=True, site="mlp", heads=1, positions=[-2])
    clean, corrupted = case.plain.ids(UNEVEN["clean"]), case.plain.ids(UNEVEN["corrupted"])
    answers = [
        (case.plain.ids(UNEVEN["clean"], text)[len(clean) :], sign) for text, sign in (("yes indeed", 1), ("no", -1))
    ]
    expected = plain_patching.effect(case.plain, clean, corrupted, answers, ("mlp", 1, 0), [-2])
    assert effect(found, layer=1) == pytest.approx(expected, abs=2e-5)
    assert found.table["ci_low"].isna().all()  # one pair has no interval
    messages = {side: [{"role": "user", "content": UNEVEN[side]}] for side in ("clean", "corrupted")}
    again = isv.localize(case.model, [UNEVEN | messages], site="mlp", heads=1, positions=-2)
    pd.testing.assert_frame_equal(again.table, found.table)


def test_a_concepts_question_follows_another_that_is_answered_on_each_side(case):
    found = isv.localize(case.model, case.concept, heads=(2, 1), max_questions=2, vectors=case.vectors)
    values, train = [], {row.prompt: row for row in case.concept.train}
    for row, sides in zip(case.concept.validation, concept_sides(case.concept, "open-ended", 1, 2, 0), strict=False):
        shown = train[sides.clean[0].content]
        chats = [
            [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), turns, strict=True)]
            for turns in ((shown.prompt, side[0], row.prompt) for side in (shown.positive, shown.negative))
        ]
        clean, corrupted = map(case.plain.ids, chats)
        ending = next(i for i in range(1, 999) if clean[-i] != corrupted[-i]) - 1
        answers = [
            (case.plain.ids(chats[0], own[0])[len(clean) :], w) for own, w in ((row.positive, 1), (row.negative, -1))
        ]
        values.append(plain_patching.effect(case.plain, clean, corrupted, answers, ("head", 2, 1), range(-ending, 99)))
    assert effect(found, layer=2) == pytest.approx(np.mean(values), abs=2e-5)
    assert found.table["auc"].tolist() == [case.vectors.auc[2, 1]]


def test_a_concepts_sides_keep_one_system_message_and_show_letters_in_the_choice_setting():
    def row(i):
        chat = [{"role": "system", "content": f"Be {i}."}, {"role": "user", "content": f"Why {i}?"}]
        return isv.Row(chat, (f"Good {i}", "Fine"), (f"Bad {i}",))

    concept = isv.load_concept(train=[row(i) for i in range(4)], validation=[row(i) for i in range(4, 8)])
    (one,) = concept_sides(concept, "open-ended", 2, 1, 0)
    assert [message.role for message in one.clean] == ["system", *["user", "assistant"] * 2, "user"]
    assert (one.clean[0].content, one.positive) == ("Be 4.", ("Good 4", "Fine"))
    (one,) = concept_sides(concept, "choice", 1, 1, 0)
    assert f"{one.clean[2].content} Good" in one.clean[1].content
    assert f"{one.corrupted[2].content} Bad" in one.clean[1].content


@pytest.mark.parametrize(("data", "position"), [(PAIRS, "all"), ([UNEVEN], "ending"), (FACTS, "ending")])
def test_the_last_residual_closes_the_whole_gap(case, data, position):
    found = isv.localize(case.model, data, site="resid", heads=3, positions=position)
    assert effect(found, layer=3) == pytest.approx(found.gap.size, abs=2e-5)
    assert abs(found.gap.size) > 1e-3
    assert found.table["recovered"][0] == pytest.approx(1 if found.gap.is_clear else np.nan, abs=1e-2, nan_ok=True)


def test_each_position_starts_at_the_first_change_and_an_earlier_one_has_no_effect(case):
    found = isv.localize(case.model, PAIRS, site="resid", heads=0)
    assert "".join(found.table["token"]) == " the one? Say"
    n = len(found.table)
    assert found.table["position"].tolist() == [*map(str, range(-n, -1)), "last"]
    for method in ("patching", "attribution"):
        assert not isv.localize(case.model, PAIRS, positions=-n - 1, method=method).table["effect"].any()
    closing = isv.localize(case.model, case.concept, heads="0.0", positions="each", max_questions=3).table["token"]
    assert "".join(closing).endswith("<end>\n<turn>assistant\n")


def test_noise_covers_the_subject_and_depends_on_the_seed_and_the_pair_alone(case):
    for fact, one in zip(
        FACTS, encode_pairs(Chat(ModelAdapter(case.model)), load_pairs(FACTS), 0, False, 3, 2), strict=True
    ):
        start, stop, *_ = one.draws[0].noise
        assert case.plain.tokenizer.decode(one.draws[0].clean[start:stop]).strip() == fact["subject"]

    def trace(facts, **options):
        options = {"site": "resid", "heads": 1, "positions": "changed", "draws": 2} | options
        return effect(isv.localize(case.model, facts, **options), layer=1)

    both = trace(FACTS)
    assert both == pytest.approx((trace(FACTS[:1]) + trace(FACTS[1:])) / 2, abs=2e-5)
    assert all(abs(trace(FACTS, **other) - both) > 1e-4 for other in ({"seed": 1}, {"noise": 1}, {"draws": 1}))


def test_the_screen_patches_the_largest_estimates_and_labels_the_rest(case, tmp_path):
    exact, rough = (isv.localize(case.model, PAIRS, method=method) for method in ("patching", "attribution"))
    screen = isv.localize(case.model, PAIRS, top_k=3)
    patched = screen.table["method"] == "patching"
    assert set(patched[patched].index) == set(rough.table["effect"].abs().nlargest(3).index)
    np.testing.assert_allclose(
        screen.table["effect"], exact.table["effect"].where(patched, rough.table["effect"]), atol=2e-5
    )
    for result in (rough, screen):
        assert all("approximation" in text for text in (repr(result), result.plot().layout.title.subtitle.text))
    assert "approximation" not in repr(exact) + exact.plot().to_json()

    merged = isv.Localization.load(exact.merge(rough).save(tmp_path / "found"))
    pd.testing.assert_frame_equal(merged.table, exact.table.assign(attribution=rough.table["effect"]))
    assert (merged.gap, merged.settings) == (rough.gap, rough.settings)
    with pytest.raises(MismatchError, match="data_hash"):
        exact.merge(isv.localize(case.model, PAIRS[:2], heads="0.0"))


def test_the_figure_sets_the_auc_beside_the_effect(case):
    found = isv.localize(case.model, case.concept, max_questions=2, top_k=2, vectors=case.vectors)
    read, control = (trace.z for trace in found.plot().data if trace.type == "heatmap")
    np.testing.assert_array_equal(read, case.vectors.auc.T)
    np.testing.assert_array_equal(control.T.ravel(), found.table["effect"])
    layers = isv.localize(case.model, PAIRS, site="mlp", positions="changed,last")
    np.testing.assert_array_equal(layers.plot().data[0].z.T.ravel(), layers.table["effect"])
    np.testing.assert_array_equal(layers.plot(position=-1).data[0].y, layers.table["effect"][1::2])
    with pytest.raises(InputError, match="No site 'head' was measured"):
        layers.plot("head")


def test_bf16_stays_near_fp32(case):
    models = case.model, case.load(dtype="bfloat16")
    full, half = (isv.localize(model, FACTS, site="resid", draws=1, top_k=8).table for model in models)
    for column in ("effect", "attribution"):
        assert np.linalg.norm(half[column] - full[column]) < 0.25 * np.linalg.norm(full[column])


def test_a_memo_is_used_only_for_the_same_work(case, monkeypatch):
    memo = {}
    first = isv.localize(case.model, PAIRS, heads="1.0", memo=memo)
    for other in ({"positions": "last"}, {"site": "mlp", "heads": 1}, {"chat": True}):
        assert effect(isv.localize(case.model, PAIRS, memo=memo, **{"heads": "1.0"} | other), layer=1) != effect(
            first, layer=1
        )
    monkeypatch.delattr(Patcher, "_gather")
    pd.testing.assert_frame_equal(isv.localize(case.model, PAIRS, heads="1.0", memo=memo).table, first.table)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([PAIRS[0], UNEVEN], {}, "Pair 2: the clean prompt has .* only the last"),
        ([UNEVEN], {"positions": "changed"}, "can be aligned"),
        ([UNEVEN], {"positions": -10}, "can be aligned"),
        (PAIRS, {"positions": -99}, "no position -99"),
        (PAIRS, {"positions": 0}, "negative indices"),
        ([UNEVEN | {"corrupted": "Is it?"}], {"positions": "each"}, "no common ending"),
        ([UNEVEN | {"corrupted": "Is it?"}], {"positions": "ending"}, "no ending"),
        ([UNEVEN | {"corrupted": UNEVEN["clean"]}], {}, "nothing to patch"),
        ([UNEVEN | {"foil": " yes indeed"}], {}, "the same tokens"),
        ([{"clean": "In ", "corrupted": "On ", "answer": "the"}], {}, "merges with the answer"),
        ([PAIRS[0] | {"clean": "# " * 300 + "Say"}], {}, "beyond the model's context"),
        ([UNEVEN | {"subject": "one"}], {}, "row 1: a pair needs either"),
        ([PAIRS[0], FACTS[0]], {}, "only some pairs have a subject"),
        ([{"question": "Why?"}], {}, "a pair has the fields"),
        ([FACTS[0] | {"subject": "e"}], {}, "in the prompt once"),
        (FACTS, {"noise": float("nan")}, "finite number"),
        (PAIRS, {"noise": 1}, "noise does not apply"),
        (PAIRS, {"shots": 2}, "shots does not apply"),
        (PAIRS, {"method": "attribution", "top_k": 2}, "top_k"),
        (PAIRS, {"template_args": {"a": 1}}, "no chat template"),
        (None, {"positions": "all"}, "can be aligned"),
        (None, {"shots": 9}, "the 8 train rows"),
    ],
)
def test_bad_input_is_refused_before_any_pass(case, monkeypatch, data, options, message):
    monkeypatch.delattr(Patcher, "_gather")
    with pytest.raises(InputError, match=message):
        isv.localize(case.model, data or case.concept, **options)


def test_labelled_texts_and_other_vectors_are_refused(case):
    rows = [{"text": f"Text {i}", "label": i % 2} for i in range(16)]
    with pytest.raises(DataError, match="labelled texts"):
        isv.localize(case.model, isv.load_concept(train=rows[:8], validation=rows[8:]))
    with pytest.raises(MismatchError, match="does not belong"):
        isv.localize(case.model, case.concept, site="mlp", vectors=case.vectors)


@pytest.mark.bridge
def test_gpt2_has_the_published_name_movers():
    model = isv.load_model("openai-community/gpt2", dtype="float32")
    found = isv.localize(model, ioi.pairs(8), top_k=6).to_frame().query("method == 'patching'")
    heads = [(row.layer, row.head) for row in found.sort_values("effect").itertuples()]
    assert (set(heads[-3:]), set(heads[:2])) == ({(9, 6), (9, 9), (10, 0)}, {(10, 7), (11, 10)})
