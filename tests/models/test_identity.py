import functools
import hashlib
import json
import shutil

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

import isv_lens as isv
from isv_lens.core.errors import InputError
from isv_lens.core.provenance import ModelInfo, digest, without_paths
from isv_lens.models import checksums
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.identity import identify, settings_of
from isv_lens.models.locations import FOLDER_VARIABLE, locate
from tests.support import tiny
from tests.support.case import mlp_weight


@pytest.fixture
def case(cases):
    return cases("llama")


def info(model):
    return ModelAdapter.of(model).info


def key(model):
    return ModelAdapter.of(model).cache_key


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_a_merge(model):
    stored = json.loads(model.tokenizer.backend_tokenizer.to_str())
    stored["model"]["merges"].pop()
    model.tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(stored)),
        chat_template=model.tokenizer.chat_template,
        **model.tokenizer.special_tokens_map,
    )


def rare_rule(model):
    model.tokenizer.backend_tokenizer.normalizer = normalizers.Replace("zebra", "horse")


def on_bridge(edit, named):
    return pytest.param(lambda model: edit(model.original_model), named, marks=pytest.mark.bridge)


def on_hooked(edit, named):
    return pytest.param(edit, named, marks=pytest.mark.hooked)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda model: mlp_weight(model).copy_(mlp_weight(model).roll(1, 0)), "the weights"),
        (lambda model: mlp_weight(model).copy_(mlp_weight(model).roll(1, 1)), "the weights"),
        (lambda model: model.tokenizer.add_tokens(["zebra"]), "the tokenizer"),
        (drop_a_merge, "the tokenizer"),
        (rare_rule, "the tokenizer's rules"),
        (lambda model: setattr(model.tokenizer, "eos_token", "<turn>"), "the end tokens"),
        on_bridge(lambda inner: setattr(inner.config, "sliding_window", 4), "the config's sliding_window"),
        on_bridge(lambda inner: setattr(inner.generation_config, "eos_token_id", tiny.EOS), "the end tokens"),
        on_bridge(lambda inner: inner.model.rotary_emb.inv_freq.mul_(2), "the buffers"),
        on_bridge(lambda inner: inner.lm_head.bias.add_(1), "the buffers"),
        on_hooked(lambda model: setattr(model.cfg, "eps", 0.1), "the config's eps"),
        on_hooked(lambda model: model.blocks[1].attn.rotary_sin.neg_(), "the buffers"),
    ],
)
def test_an_edit_in_memory_is_named(case, edit, named):
    model = case.load()
    before, before_key = info(model), key(model)
    with torch.no_grad():
        edit(model)
    assert before.differences(info(model)) == info(model).differences(before) == [named]
    assert str(before) != str(info(model))
    assert before_key != key(model)


def test_what_cannot_change_the_output_does_not_count(case, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(case.folder, dtype=torch.bfloat16).save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(case.folder, padding_side="left").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", use_cache=False, attention_dropout=0.1, transformers_version="5.0.0")
    edit_json(tmp_path / "generation_config.json", temperature=0.1)
    assert info(isv.load_model(tmp_path, dtype="bfloat16")).identity == info(case.model).identity


def test_either_model_class_has_the_identity_of_its_hugging_face_model(each):
    model, tokenizer = each.plain.model, hf.AutoTokenizer.from_pretrained(each.folder)
    assert info(each.model).identity == identify(model, tokenizer, checksums.of_weights(model), [tiny.EOS, tiny.END])


@pytest.mark.bridge
def test_running_a_model_whose_rope_adapts_changes_nothing(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = hf.LlamaConfig(**tiny.SIZES | {"max_position_embeddings": 8, "rope_parameters": rope})
    model = isv.load_model(tiny.save(tiny.random_model(config), tmp_path))
    before = info(model), key(model)
    model.original_model(torch.arange(20)[None])
    assert (info(model), key(model)) == before


def test_an_upgrade_may_add_and_rename_settings_but_not_change_them(case):
    before = info(case.model).identity
    config = {name.replace("mlp_bias", "bias_in_mlp"): value for name, value in before.config.items()} | {"new": "0"}
    after = before.model_copy(
        update={"libraries": "later", "config": config, "internals": dict.fromkeys(before.internals, "other")}
    )
    assert before.differences(after) == []
    config["hidden_act"] = "other"
    assert before.differences(after) == ["the config's hidden_act"]


def test_a_config_inside_the_config_counts_by_its_settings(monkeypatch):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.MptConfig(n_layers=1))
    before = settings_of(model)
    monkeypatch.setattr("transformers.configuration_utils.__version__", "99.0")
    assert settings_of(model) == before
    model.config.attn_config.alibi_bias_max = 4
    assert [name for name, value in settings_of(model).items() if value != before[name]] == [
        "attn_config.alibi_bias_max"
    ]


def test_a_set_in_a_config_counts_by_its_members_in_any_order():
    """Python orders these two by when they were added, as it orders texts by each process's own seed."""

    def settings(members):
        with torch.device("meta"):
            return settings_of(hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.SIZES, kinds=set(members))))

    assert settings([0, 8]) == settings([8, 0]) != settings([0, 9])


def test_a_stored_digest_is_of_the_json_alone():
    assert digest({"b": (1, None), "a": "x"}) == hashlib.sha256(b'{"a": "x", "b": [1, null]}').hexdigest()[:16]
    with pytest.raises(TypeError):
        digest(object())


def test_format_1_is_compared_by_its_fingerprint(case, cases):
    old = ModelInfo(**info(case.model).model_dump(exclude={"identity"}))
    assert old.differences(info(case.model)) == info(case.model).differences(old) == []
    assert old.differences(info(cases("qwen2").model)) == ["the weights or the chat template"]


@given(st.permutations(range(6)), st.sampled_from([0, 1]))
def test_the_checksum_tells_every_order_of_rows_and_columns(order, dim):
    weight = torch.eye(6)  # whose rows and columns all have the same sum
    moved = weight.index_select(dim, torch.tensor(order))
    assert (checksums.checksum(moved) == checksums.checksum(weight)) == moved.equal(weight)


def test_the_cache_key_follows_the_dtype_and_the_smallest_edit(case):
    model = case.load()
    assert key(model) == key(case.model) != key(case.load(dtype="bfloat16"))
    mlp_weight(model).data[0, 1] *= 1 + 1e-6
    assert key(model) != key(case.model)


def test_hooks_leave_the_model_the_same_but_share_no_work(case):
    model, unhooked = case.model, key(case.model)
    with isv.iti(case.vectors, k=1, alpha=1).on(model):
        lm = ModelAdapter(model)
        assert lm.cache_key == lm.cache_key
        assert len({unhooked, lm.cache_key, key(model)}) == 3
        assert lm.info.identity.hooks
        assert not lm.info.differences(case.vectors.provenance.model)
    assert key(model) == unhooked


def test_every_kind_of_hook_is_seen(case):
    model = case.load()
    lm, mlp, name = ModelAdapter(model), model.blocks[1].mlp, "blocks.1.attn.hook_z"
    disguised = functools.wraps(type(mlp).forward)(lambda *args: None)
    for attach in (
        mlp.register_forward_hook,
        mlp.register_full_backward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        with attach(functools.partial(disguised)):
            assert lm.has_hooks()
        assert not lm.has_hooks()
    with model.hooks(bwd_hooks=[(name, lambda grad, hook: None)]):
        assert lm.has_hooks()
    model.add_perma_hook(name, lambda z, hook: z)
    assert lm.has_hooks()


def test_a_local_model_is_found_again_only_through_the_private_record(case, tmp_path, monkeypatch):
    folder = shutil.copytree(case.folder, tmp_path / "private" / "gpt2")  # named like an alias
    monkeypatch.chdir(folder.parent)
    model = isv.load_model("./gpt2")
    monkeypatch.chdir(tmp_path)
    stored = ModelInfo.model_validate_json(info(model).model_dump_json())
    assert (stored.name, locate(stored)) == ("gpt2", (str(folder), None))
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="Give --model"):
        locate(stored)


def test_format_1_keeps_its_paths_to_itself_and_is_still_found(tmp_path, monkeypatch):
    def stored(name, adapter=None, revision=None):
        return ModelInfo(name=name, adapter=adapter, revision=revision, dtype="float32", fingerprint="f" * 32)

    monkeypatch.chdir(tmp_path)
    for name in ("runs/m", "runs/lora"):
        (tmp_path / name).mkdir(parents=True)
    old = stored(str(tmp_path / "runs/m"), "runs/lora")
    assert (old.name, old.adapter) == ("m", "lora")
    assert locate(old) == (str(tmp_path / "runs/m"), str(tmp_path / "runs/lora"))
    shared = ModelInfo(**old.model_dump())
    assert shared == old
    assert "runs" not in repr(old) + old.model_dump_json()
    with pytest.raises(InputError, match="Give --model"):
        locate(shared)
    assert locate(stored("org/model", revision="abc")) == ("org/model", None)
    for name in ("gpt2", "moved/away", "/moved/away", r"C:\Users\ann\away"):
        with pytest.raises(InputError, match="Give --model"):
            locate(stored(name))


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("iti --model /home/ann/work/m --out=~/runs/x", "iti --model m --out=x"),
        ("--concepts a.jsonl,/data/b.jsonl,../../ann/c.jsonl", "--concepts a.jsonl,b.jsonl,c.jsonl"),
        ("runs/../../ann/m/ and ~ann/m", "m and m"),
        ("No such file: '/home/ann/my work/m'.", "No such file: 'm'."),
        ('{"out": "/srv/x", "seed": 1}', '{"out": "x", "seed": 1}'),
        (r"--model C:\Users\Ann Lee\m --out D:/runs/x \\server\ann\y ..\ann\z", "--model m --out x y z"),
        (r"in /home/ann or C:\Users\ann (file:///home/ann/m)", "in ~ or ~ (m)"),
        ("/home/ann/score.py:judge", "score.py:judge"),
        ("--model org/m https://host/a/b?c=/d/e runs/x --alphas=-5..5 a / b </think> ~5 s", None),
    ],
)
def test_paths_are_cut_to_their_last_names(text, cleaned):
    assert without_paths(text) == (cleaned or text)
