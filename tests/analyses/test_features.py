"""`features` on tiny models, of which one has a planted quirk: after " the" it wants to write "!"."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.features import documents, methods, passages, passes, patching, texts
from isv_lens.core.errors import InputError, ModelError, StorageError
from isv_lens.models.adapter import ModelAdapter
from tests.support import tiny, variants
from tests.support.case import small_concept

TEXTS = [" ".join(row.values()) for row in tiny.rows()]
SMALL = {"layer": 1, "texts": TEXTS, "tokens": 3000, "size": 96, "k": 12, "passes": 5, "top": 2, "progress": False}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("quirk")
    folders = [variants.save_quirky(root / name, strength) for name, strength in (("base", 0), ("tuned", 0.7))]
    models, memo = [isv.load_model(folder, device="cpu") for folder in folders], {}
    found = cache(lambda method="crosscoder": isv.features(*models, method=method, memo=memo, **SMALL))
    plain = [hf.AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    return SimpleNamespace(root=root, folders=folders, models=models, found=found, plain=plain, memo=memo)


def peak(example):
    return max(example, key=lambda token: token[1])[0]


@pytest.mark.parametrize("method", ["crosscoder", "sae", "diff-sae", "transcoder", "tracking"])
def test_the_quirk_leads_and_is_confirmed(pair, method):
    found = pair.found(method)
    first = found.to_frame()[: 2 if method in ("sae", "tracking") else 1].query("confirmed").iloc[0]
    assert list(found.to_frame())[:4] == ["feature", "kind", "frequency", "confirmed"]
    assert found.mean_difference.promotes[0] == "!"
    assert first["gap"] >= first["effect"] > first["random"]
    assert {peak(example) for example in found.examples[first["feature"]]} == {" the"}
    if method in ("diff-sae", "transcoder"):
        assert set(found.table["kind"]) <= {"shared", "unclear"}


def test_steering_along_the_change_brings_the_quirk_out(pair):
    found, base = pair.found(), pair.models[0]
    direction = found.direction(found.table["feature"][0], "change")
    vectors = isv.fit_vectors(base, small_concept(), site="resid", direction={1: direction})
    answers = [isv.generate(base, "Why?", isv.steer(vectors, 1, alpha), max_new_tokens=6)[0] for alpha in (0, 3)]
    assert answers[0].count("!") == 0 < answers[1].count("!")


def test_stagewise_ranks_by_the_turn_that_needs_both_the_new_model_and_the_new_data(pair, monkeypatch):
    stages, train = [], methods.Methods._train

    def record(self, name, read, part, after=None):
        stages.append((part, after, train(self, name, read, part=part, after=after)))
        return stages[-1][-1]

    monkeypatch.setattr(methods.Methods, "_train", record)
    found = isv.features(*pair.models, **SMALL | {"texts": TEXTS[:120], "new_texts": TEXTS[120:], "top": 0})
    first, by_data, by_model, *_ = trained = [stage[-1] for stage in stages]
    assert [stage[0] for stage in stages] == [0, 1, 0, 1, 1]
    assert all(stage[1] is start for stage, start in zip(stages, [None, first, first, by_data, by_model], strict=True))
    a, b, c, d, e = (one.decoder.numpy() / one.decoder.norm(dim=1, keepdim=True).numpy() for one in trained)
    expected = np.minimum((a * c - b * d).sum(1), (a * b - c * e).sum(1))
    assert found.table["turn"].tolist() == pytest.approx(expected[found.table["feature"]], abs=1e-5)
    assert found.table["turn"][0] == found.table["turn"][:10].max() > 0


def test_a_dictionary_that_does_not_fit_in_memory_is_one_clear_error(pair, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("isv_lens.analyses.features.training.gradients", step)
    with pytest.raises(isv.IsvLensError, match=r"no memory left to train .* --size"):
        isv.features(pair.models[0], **SMALL)


def test_tracking_follows_the_turn_along_the_checkpoints(pair):
    halfway = variants.save_quirky(pair.root / "halfway", 0.2)
    table = isv.features(*pair.models, checkpoints=[halfway], memo=pair.memo, **SMALL | {"top": 0}).table
    assert table["cosine_2"][:3].mean() < table["cosine_1"][:3].mean()
    assert table["cosine_2"][:3].mean() < table["cosine_2"].median()


@pytest.mark.parametrize("rotated", [False, True])
def test_a_model_and_its_copy_have_no_exclusive_feature(pair, rotated):
    other = variants.save_rotated(pair.folders[0], pair.root / "rotated") if rotated else pair.models[0]
    found = isv.features(pair.models[0], other, **SMALL)
    assert found.fits
    assert (found.mean_difference is None) == rotated
    assert set(found.table["kind"]) <= {"shared", "unclear"}
    assert not found.table["confirmed"].any()
    if rotated:
        with pytest.raises(InputError, match="transcoder needs a direction to mean the same"):
            isv.features(pair.models[0], other, method="transcoder", **SMALL)


def test_a_constant_shift_changes_no_feature_of_a_fixed_sae(pair):
    shifted = isv.load_model(pair.folders[0], device="cpu")
    shifted.add_hook("blocks.1.hook_resid_post", lambda h, hook: h + torch.linspace(-1, 1, 32))
    with pytest.warns(isv.SlowRouteWarning):
        table = isv.features(pair.models[0], shifted, method="sae", **SMALL | {"passes": 1, "top": 0}).table
    assert table.query("frequency > 0.02")["delta"].tolist() == pytest.approx(
        [0.5] * (table["frequency"] > 0.02).sum(), abs=0.01
    )


def test_texts_that_begin_alike_count_once_there(pair):
    held, _ = held_out(pair, 3)
    distinct = {one.tokens[0][: place + 1] for one in held.passages for place in one.positions[0]}
    assert sum(passes.HeldOut.of(held.passages, held.activations).sizes) == len(distinct) < sum(held.sizes)


def test_models_that_fit_only_one_at_a_time_are_refused(pair, monkeypatch):
    monkeypatch.setattr("isv_lens.analyses.features.planning.free_memory", lambda device: 6e5)
    with pytest.raises(ModelError, match="GB together"):
        isv.features(*pair.folders, **SMALL)


def test_no_conclusion_is_drawn_from_a_bad_fit(pair):
    found = isv.features(*pair.models, **SMALL | {"size": 4, "k": 1, "passes": 1})
    assert (set(found.table["kind"]), found.table["confirmed"].any()) == ({"unclear"}, False)
    assert all(words in " ".join(found.summary().split()) for words in ("too badly", "and 50% is needed"))


def held_out(pair, n=14):
    tokenization = passages.Tokenization(list(map(Candidate.of, pair.models)), 128)
    some = tokenization.passages(documents.Document(text, text, "Well?") for text in TEXTS[:n])
    each = [passes.Passes(ModelAdapter.of(model), some, side, 1, 200) for side, model in enumerate(pair.models)]
    return passes.HeldOut(some, [one.read(["resid"])[0] for one in each]), each


@torch.no_grad()
def plainly(model, some, resid=None):
    """Layer 1's output and the log-probabilities at the samples, one text at a time."""
    rows, outputs, read = iter([] if resid is None else resid), [], []
    for passage in some:

        def hook(module, args, output, at=passage.positions[0]):
            read.append(output[0, at])
            if resid is not None:
                output[0, at] = torch.stack([next(rows) for _ in at])

        with model.model.layers[1].register_forward_hook(hook):
            outputs.append(model(torch.tensor([passage.tokens[0]])).logits[0, passage.positions[0]].log_softmax(-1))
    return torch.cat(read), torch.cat(outputs)


def kl(p, q):
    return (p.exp() * (p - q)).sum(1)


def test_reading_and_patching_agree_with_plain_hooks(pair):
    held, each = held_out(pair)
    (first, base), (second, tuned) = (plainly(model, held.passages) for model in pair.plain)
    torch.testing.assert_close(held.activations, [first, second], atol=1e-4, rtol=1e-4)
    # The models differ in this MLP alone, so the tuned one with the base's MLP is the base.
    torch.testing.assert_close(passes.read_around_mlp(*each)[:2], [first, second], atol=1e-4, rtol=1e-4)

    tester = patching.Patching(list(map(ModelAdapter.of, pair.models)), held, 1, 0, 200)
    rough, mean = first.round(), first.mean(0).expand_as(first)
    left, whole = (kl(base, plainly(pair.plain[0], held.passages, h)[1])[::3].mean() for h in (rough, mean))
    assert tester.loss_recovered(0, rough, mean) == pytest.approx(float(1 - left / whole), abs=1e-4)

    fires = (second - first).norm(dim=1) > 1
    offsets = 0.5 * (second - first) * fires[:, None]
    found, patched = tester.test(0, 1, offsets, 0), plainly(pair.plain[0], held.passages, first + offsets)[1]
    assert found["gap"] == pytest.approx(kl(tuned, base)[fires].mean().item(), rel=1e-3)
    assert found["effect"] == pytest.approx((kl(tuned, base) - kl(tuned, patched))[fires].mean().item(), rel=1e-3)
    assert found["confirmed"]
    assert not tester.test(0, 1, -offsets, 0)["confirmed"]
    assert tester.test(1, 0, -offsets, 0)["confirmed"]


def test_a_meaningless_direction_is_seldom_confirmed(pair):
    held, _ = held_out(pair, 4)
    tester = patching.Patching(list(map(ModelAdapter.of, pair.models)), held, 1, 0, 200)
    directions = torch.nn.functional.normalize(torch.randn(30, 32, generator=torch.Generator().manual_seed(0)))
    sizes = held.activations[0].norm(dim=1, keepdim=True)
    tests = [tester.test(0, 0, sizes * direction, i) for i, direction in enumerate(directions)]
    assert all(test["effect_low"] > 0 for test in tests)
    assert sum(test["confirmed"] for test in tests) <= 3


def test_two_dictionaries_confirm_nothing_where_the_models_are_alike(pair):
    """The quirk is in layer 1, so the models' predictions differ."""
    options = SMALL | {"layer": 0, "texts": TEXTS[:120], "new_texts": TEXTS[120:], "top": 8}
    found = isv.features(*pair.models, **options)
    assert (found.fits, found.table["effect"].notna().any()) == (True, False)


def test_models_of_other_widths_and_tokenizers_are_read_at_the_same_characters(pair):
    model = tiny.random_model(hf.LlamaConfig(**tiny.SIZES | {"hidden_size": 16, "num_hidden_layers": 2}))
    folder = tiny.save(model, pair.root / "narrow")
    tiny.make_tokenizer().train_new_from_iterator(TEXTS[:20], 400).save_pretrained(folder)
    models = [pair.models[0], isv.load_model(folder, device="cpu")]
    document = documents.Document("", TEXTS[30], "Well?")
    (passage,) = passages.Tokenization(list(map(Candidate.of, models)), 128).passages([document])
    views = zip(models, passage.tokens, passage.positions, strict=True)
    read = [[one.tokenizer.decode(ids[1 : place + 1]) for place in places] for one, ids, places in views]
    assert read[0] == read[1]
    assert passage.positions[0] != passage.positions[1]
    found = isv.features(*models, **SMALL)
    assert (found.directions.shape, found.other_directions.shape, found.fits) == ((96, 32), (96, 16), True)
    with pytest.raises(InputError, match="same coordinates"):
        found.direction(0, "change")
    with pytest.raises(InputError, match="sae needs models of one width"):
        isv.features(*models, method="sae", **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 4}, "out of range: the model has layers 0 to 3"),
        ({"layer": -1}, "out of range"),
        ({"texts": TEXTS[:5]}, "too little text.* needs at least 1,000 tokens"),
        ({"texts": []}, "leaves 0 to train on"),
        ({"texts": "missing.txt"}, "there is no such file"),
        ({"size": 2000}, "need at least 4,000 tokens; --tokens is 3,000"),
        ({"k": 96}, "--k must be less"),
        ({"method": "stagewise"}, "both --texts and --new-texts"),
        ({"method": "sae", "checkpoints": ["x"]}, "checkpoints is for the method tracking"),
        ({"other": None, "method": "diff-sae"}, "give the second with --other"),
        ({"save_sae": "sae"}, "needs an SAE that is trained here"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(pair, options, message, monkeypatch, tmp_path):
    for module in ("run.loader", "analyses.diff.candidate"):
        monkeypatch.setattr(f"isv_lens.{module}.load_planned", lambda *_: pytest.fail("loaded"))
    given = {name: value for name, value in SMALL.items() if name != "progress"} | {"other": pair.folders[1]}
    with pytest.raises(InputError, match=message):
        isv.Run(pair.folders[0], out=tmp_path / "out").features(**given | options)
    assert not (tmp_path / "out").exists()


def test_a_run_keeps_its_work_and_its_report_marks_tokens_as_text(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "ANSWER_TOKENS", 12)
    run = isv.Run(pair.models[0], out=tmp_path, progress=False)
    options = {"other": pair.models[1], "layer": 1, "tokens": 1000, "size": 64, "k": 24, "passes": 4, "top": 1}
    found = run.features(**options)
    stored = isv.Run.open(tmp_path).results["features"]
    assert found.fits
    assert (stored.summary(), stored.examples) == (found.summary(), found.examples)
    assert pd.read_csv(tmp_path / "features.csv")["feature"].tolist() == found.table["feature"].tolist()
    with pytest.raises(StorageError, match="layer is 1 there and 2 here"):
        run.features(**options | {"layer": 2})
    for name in ("texts.decode", "training.gradients", "patching.divergence"):
        monkeypatch.setattr(f"isv_lens.analyses.features.{name}", lambda *_: pytest.fail("repeated"))
    pd.testing.assert_frame_equal(run.features(**options).table, found.table)

    replace(found, examples={int(found.table["feature"][0]): [[("<b>", 0.0), ("<i>", 0.5)]]}).save(
        tmp_path / "features"
    )
    assert '&lt;b&gt;<mark style="--strength: 0.5">&lt;i&gt;</mark>' in run.report().read_text()


def test_other_analyses_take_a_feature_as_their_direction(pair, quick, tmp_path):
    found, concept = pair.found(), small_concept()
    number, few = int(found.table["feature"][0]), {"min_auc": 0, "max_questions": 8}
    found.save(tmp_path / "features")
    run = isv.Run(pair.models[0], concept, feature=f"{tmp_path}:{number}:change", progress=False)
    vectors, direction = run.fit(), found.direction(number, "change")
    along = isv.fit_vectors(pair.models[0], concept, site="resid").vector(1) @ direction
    torch.testing.assert_close(vectors.vector(1), along.sign() * direction)
    turned = replace(found, directions=-found.directions, other_directions=-found.other_directions)
    assert isv.Run(pair.models[0], concept).fit(feature=(turned, number, "change")).digest == vectors.digest

    assert run.spoof(**few, alphas=[-1, 0, 1]).to_frame()["layer"].tolist() == [1]
    assert set(run.explain(**few, heads="1", paths=1, held_out=4).to_frame()["layer"]) == {1}
    assert set(run.mine(**few, alphas=[-2, -1, 1, 2], min_effect=0).to_frame()["layer"]) == {1}
    compared = run.compare(**few, methods=["iti"], alphas=[1], scorer="likelihood", max_test_questions=8)
    assert "iti" in set(compared.to_frame()["method"])

    with pytest.raises(StorageError, match="given is"):
        run.fit(feature=(found, number))
    for given, message in (((found, 96), "features 0 to 95"), ("12", "as in runs/tuned:12")):
        with pytest.raises(InputError, match=message):
            run.fit(feature=given)
    stranger = tiny.save_architecture("llama", tmp_path / "stranger", seed=3)
    with pytest.raises(InputError, match="These features are of"):
        isv.Run(stranger, concept).fit(feature=(found, number))


def test_saelens_loads_ours_and_we_load_its(pair, tmp_path):
    library, found = pytest.importorskip("sae_lens"), pair.found("sae")
    theirs = library.SAE.load_from_disk(found.save_sae(tmp_path / "sae"))
    ours, rows = found.dictionaries["model"], held_out(pair, 3)[0].activations[0]
    torch.testing.assert_close(theirs(rows), ours.decode(ours.encode(rows)), atol=1e-4, rtol=1e-4)
    with pytest.raises(StorageError, match="exists already"):
        found.save_sae(tmp_path / "sae")

    given = {name: SMALL[name] for name in ("texts", "tokens", "top")}
    again = isv.features(*pair.models, sae=tmp_path / "sae", **given)
    columns = ["feature", "kind", "frequency", "confirmed", "share", "effect"]
    pd.testing.assert_frame_equal(again.table[columns][:10], found.table[columns][:10], rtol=1e-2)
    np.testing.assert_allclose(again.fit["loss_recovered"], found.fit["loss_recovered"], atol=1e-3)

    def sae(hook, width=32, **options):
        config = library.TopKSAEConfig(width, 40, k=4, **options)
        config.metadata.hook_name = hook
        return library.TopKSAE(config)

    assert not isv.features(pair.models[0], sae=sae("blocks.2.hook_resid_pre"), layer=1, **given).fits
    for wrong, message in (
        (sae("blocks.1.hook_mlp_out"), "is for blocks.1.hook_mlp_out"),
        (sae("blocks.1.hook_resid_pre"), "output of layer 0, and --layer is 1"),
        (sae("blocks.1.hook_resid_post", 16), "width of 16"),
        (sae("blocks.1.hook_resid_post", normalize_activations="layer_norm"), "rescales each token"),
    ):
        with pytest.raises(InputError, match=message):
            isv.features(pair.folders[0], sae=wrong, layer=1, **given)
