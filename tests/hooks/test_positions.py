import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError
from tests.support.case import padded

HEAD, READ = (1, 1), (3, 2)


def last_products(case, texts, where=None):
    offsets = case.offsets([HEAD], 4) if where else None
    return (
        torch.stack([case.plain.run(ids, offsets, where or slice(0))[0][READ[0], -1, READ[1]] for ids in texts]).float()
        @ case.vectors.mu[READ]
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_a_padded_batch_is_steered_and_read_at_each_last_real_token(cases, name, side):
    case = cases(name)
    texts = [case.plain.ids(question) for question in [*case.questions[:2], "Hm?"]]
    tokens, mask = padded(texts, side)
    expected = last_products(case, texts, slice(-1, None))[:, None]

    probe = isv.record_inner_products(case.vectors, READ, attention_mask=mask)
    hooks = isv.steer(case.vectors, HEAD, 4, positions="last", attention_mask=mask) + probe
    case.model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=hooks)
    torch.testing.assert_close(probe.values, expected, atol=1e-4, rtol=1e-4)

    probe = isv.record_inner_products(case.vectors, READ)
    with (isv.steer(case.vectors, HEAD, 4, positions="last") + probe).on(case.model):
        case.model.run_with_cache(tokens, attention_mask=mask)
    torch.testing.assert_close(probe.values, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_list_of_strings_is_read_at_each_last_token(case, side):
    probe, texts = isv.record_inner_products(case.vectors, READ), ["Will it rain on the garden party?", "No"]
    model = case.load()
    model.tokenizer.padding_side = side
    with probe.on(model):
        model(texts)
    expected = last_products(case, [model.to_tokens(text)[0].tolist() for text in texts])
    torch.testing.assert_close(probe.values[:, 0], expected, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_known_is_refused(case):
    tokens, mask = padded([case.plain.ids("Hm?"), case.plain.ids(case.questions[0])], "right")
    probe = isv.record_inner_products(case.vectors, READ)
    for hooks in (probe, isv.steer(case.vectors, HEAD, positions="last")):
        with pytest.raises(InputError, match="bare hook"):
            case.model.run_with_hooks(tokens, fwd_hooks=hooks)
    with probe.on(case.model), pytest.raises(InputError, match="may be padded"):
        case.model(tokens)
    with pytest.raises(InputError, match="attention_mask has the shape"):
        case.model.run_with_hooks(
            tokens[:, :5], fwd_hooks=isv.record_inner_products(case.vectors, READ, attention_mask=mask)
        )
    with pytest.raises(InputError, match="positions"):
        isv.steer(case.vectors, HEAD, positions="first")


def test_positions_beyond_a_given_mask_count_as_generated(case):
    prompt, whole = case.plain.ids("Hm?"), case.plain.ids("Hm?", "It will be fine.")
    bundle = isv.steer(case.vectors, HEAD, 4, positions="generated", attention_mask=torch.ones(1, len(prompt)))
    expected = case.plain.run(whole, case.offsets([HEAD], 4), slice(len(prompt), None))[1]
    torch.testing.assert_close(
        case.model.run_with_hooks(torch.tensor([whole]), fwd_hooks=bundle)[0], expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("positions", ["all", "prompt", "last", "generated"])
def test_the_models_own_generate_is_steered_alike_with_and_without_its_cache(cases, positions, cached):
    case = cases("llama")
    with isv.steer(case.vectors, HEAD, 25, positions=positions).on(case.model):
        for question in case.questions[:2]:  # the second call must not count as a continuation
            tokens = isv.tokenize(case.model, question)
            found = case.model.generate(
                tokens, max_new_tokens=8, do_sample=False, use_past_kv_cache=cached, verbose=False
            )
            expected = case.plain.greedy(question, 8, case.offsets([HEAD], 25), positions)
            assert found[0, tokens.shape[1] :].tolist()[: len(expected)] == expected


@pytest.mark.bridge
@pytest.mark.parametrize("cached", [True, False])
def test_hugging_faces_generate_is_followed_too(case, cached):
    tokens, mask = padded([case.plain.ids(question) for question in case.questions[:2]], "left")
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6, "use_cache": cached}
    with isv.steer(case.vectors, HEAD, 25, positions="last").on(case.model):
        found = case.model.original_model.generate(tokens, attention_mask=mask, **options)
    expected = [case.plain.greedy(question, 6, case.offsets([HEAD], 25), "last") for question in case.questions[:2]]
    assert found[:, tokens.shape[1] :].tolist() == expected


def test_an_interrupt_leaves_only_the_users_own_hooks(case):
    model, calls = case.load(), []
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: calls.append(1))
    before, attributes = model("Hm?"), set(vars(model))
    with pytest.raises(KeyboardInterrupt), isv.steer(case.vectors, (0, 0), 9, positions="last").on(model):
        raise KeyboardInterrupt
    assert torch.equal(model("Hm?"), before)
    assert len(calls) == 2
    assert not {"forward", "generate"} & (set(vars(model)) - attributes)
