"""Affine, curved and conditional steering, as a recipient's script runs them."""

import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError
from tests.exporting.support import HEADS, script
from tests.support.case import padded
from tests.support.operators import CLOSE, GREEDY, halving

pytestmark = pytest.mark.usefixtures("unmeasured")


@pytest.fixture(scope="module")
def bundles(llama, wide):
    texts = [{"text": question, "value": i % 3} for i, question in enumerate(llama.questions)]
    condition = halving(llama, llama.questions)[0]
    kernel = isv.fit_kernel(llama.model, llama.vectors, llama.concept, HEADS, 3, degrees=[2], components=[5])
    return {
        "affine": isv.affine(wide("llama", "mlp"), 1, 5),
        "kernel": kernel,
        "manifold": isv.fit_manifold(llama.model, texts, 2).to(0.5),
        "conditional": isv.steer(llama.vectors, HEADS, 6).when(condition) + kernel.when(~condition),
    }


@pytest.mark.parametrize("name", ["affine", "kernel", "manifold", "conditional"])
def test_the_script_steers_a_padded_batch_as_we_do_and_other_formats_refuse(llama, bundles, name, tmp_path):
    bundle, plain = bundles[name], llama.plain
    for format in ("weights", "gguf"):
        with pytest.raises(InputError, match=f"^The {format} format cannot carry {name} steering. Use the hooks"):
            isv.export(llama.model, bundle, tmp_path / format, format)
    exported = isv.export(llama.model, bundle, tmp_path / "hooks")
    assert (exported.check.conclusive, exported.cautions) == (True, ())
    tokens, mask = padded([plain.ids(question) for question in llama.questions], "left")
    with script(exported).apply(plain.model, prompt_mask=mask):
        answers = plain.model.generate(tokens, attention_mask=mask, **GREEDY)[:, -3:]
    expected = isv.generate(llama.model, llama.questions, bundle, max_new_tokens=3)
    assert [plain.tokenizer.decode(answer).strip() for answer in answers] == expected
    assert expected != isv.generate(llama.model, llama.questions, max_new_tokens=3)


def test_the_check_is_conclusive_whether_or_not_its_prompt_meets_the_condition(llama, tmp_path):
    condition = halving(llama, llama.questions)[0]
    for i, each in enumerate((condition, ~condition)):
        exported = isv.export(llama.model, isv.steer(llama.vectors, HEADS, 6).when(each), tmp_path / str(i))
        assert exported.check.conclusive
        assert f"only for prompts that meet `{each.name}`" in (exported.path / "README.md").read_text()
    with pytest.raises(ValueError, match="pass prompt_mask"), torch.no_grad():
        script(exported).apply(llama.plain.model)


def test_the_check_is_conclusive_where_the_two_branches_are_opposite(llama, tmp_path):
    condition, bundle = halving(llama, llama.questions)[0], isv.steer(llama.vectors, HEADS, 6)
    exported = isv.export(llama.model, bundle.when(condition) - bundle.when(~condition), tmp_path / "hooks")
    assert (exported.check.conclusive, exported.cautions) == (True, ())
    assert exported.check.effect > 0.01  # and not the rounding that is left where they cancel


def test_the_scripts_decisions_follow_their_cache(llama, tmp_path):
    plain, asked = llama.plain, [f"Is it {n}?" for n in range(2)]
    (condition, met), prompts = halving(llama, asked), [plain.ids(question) for question in asked]
    exported = isv.export(llama.model, isv.steer(llama.vectors, HEADS, 40).when(condition), tmp_path / "hooks")
    expected = [
        plain.run([*ids, 7], llama.offsets(HEADS, 40 * yes))[1][-1] for ids, yes in zip(prompts, met, strict=True)
    ]
    with torch.no_grad():
        unseen = plain.model(torch.tensor(prompts[:1]), use_cache=True).past_key_values
        with script(exported).apply(plain.model, prompt_mask=torch.ones(1, len(prompts[0]))):
            caches = [plain.model(torch.tensor([ids]), use_cache=True).past_key_values for ids in prompts]
            found = [plain.model(torch.tensor([[7]]), past_key_values=cache).logits[0, -1] for cache in caches]
            with pytest.raises(ValueError, match="did not see the prompts"):
                plain.model(torch.tensor([[7]]), past_key_values=unseen)
    torch.testing.assert_close(found, expected, **CLOSE)
