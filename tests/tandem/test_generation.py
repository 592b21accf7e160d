"""Sampling, and generation with a cache against a model that reads the whole text at each step."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tandem as td
from examples import gpt2
from tandem.errors import ProgramError, RunError
from tests.support import assert_close, run

NAME = "distilbert/distilgpt2"
CHANCES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 9, "top_p": 1}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
)
def test_sampling_follows_the_chances(options, weights):
    td.random.seed(0)
    drawn = run("numpy", lambda x: td.sample(x, **options), np.tile(np.log(CHANCES, dtype=np.float32), (4000, 1)))
    shares, expected = np.bincount(drawn, minlength=5) / 4000, np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def whole_text_logits(model, tokens):
    w = {name: torch.from_numpy(x.numpy()).double() for name, x in model.state_dict().items()}

    def layer(function, name, x, *sizes):
        return function(x, *sizes, w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
    for i, block in enumerate(model.h):
        parts = layer(functional.linear, f"h.{i}.attn.c_attn", layer(functional.layer_norm, f"h.{i}.ln_1", x, [12]))
        q, k, v = parts.unflatten(-1, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + layer(functional.linear, f"h.{i}.attn.c_proj", attended)
        hidden = layer(functional.linear, f"h.{i}.mlp.c_fc", layer(functional.layer_norm, f"h.{i}.ln_2", x, [12]))
        x = x + layer(functional.linear, f"h.{i}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
    return layer(functional.layer_norm, "ln_f", x, [12]) @ w["wte.weight"].T


@pytest.mark.modes
def test_a_cache_gives_the_tokens_of_the_whole_text(device, rng):
    model = gpt2.GPT2(2, 3, 12, 16, 37)
    model.load_state_dict({name: rng.standard_normal(x.shape, np.float32) for name, x in model.state_dict().items()})
    write = gpt2.writer(model, 6, device)
    for length in (1, 2, 10):
        text = torch.tensor(prompt := rng.integers(37, size=(1, length)))
        for _ in range(6):
            text = torch.cat([text, whole_text_logits(model, text)[:, -1:].argmax(-1)], 1)
        assert write(prompt).tolist() == text.tolist()
    assert write.stats.compiles == 1


def counting(tokens, start):
    return td.nn.functional.one_hot((tokens + 1) % 10, 10).astype(td.float32)


def test_rows_stop_one_by_one(device):
    seen, prompt = [], np.uint8([[0, 6], [0, 1]])
    tokens = run(device, lambda x: td.generate(counting, x, 20, stop=[5, 8], report=seen.append), prompt)
    assert (tokens.tolist(), tokens.dtype) == ([[0, 6, 7, 8, 8, 8], [0, 1, 2, 3, 4, 5]], np.int64)
    assert np.transpose(seen).tolist() == tokens[:, 2:].tolist()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 2], {}, "batch, length"),
        (np.zeros((1, 0), int), {}, "at least one token"),
        ([[1]], {"temperature": td.ones(())}, "close over it"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": 1, "top_p": 0}, "top_p"),
    ],
)
def test_mistakes(prompt, options, message):
    with pytest.raises(ProgramError, match=message):
        td.generate(counting, prompt, 3, **options)


def test_logits_of_the_wrong_shape_are_refused():
    with pytest.raises(ProgramError, match="must give logits"):
        td.generate(lambda tokens, start: counting(tokens, start)[:, -1], [[1, 2]], 3)


@pytest.mark.parametrize("logits", [[0, np.inf, 1], [-np.inf, np.nan, 1]])
@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.5}])
def test_a_logit_that_is_not_finite_wins(logits, options):
    assert set(run("numpy", lambda x: td.sample(x, **options), np.float32([logits] * 20))) == {1}


def test_a_cache_takes_its_position_from_a_tensor(device, rng):
    def attend(x, second):
        cache = td.nn.KeyValueCache(1, 2, 3, 4)
        td.for_loop(2, lambda i, _: cache.attend(*[td.narrow(x, 2, i, 1)] * 3, i).sum(), 0.0)
        return cache.attend(*[x[:, :, 2:]] * 3, second)

    x, f = torch.from_numpy(rng.standard_normal((1, 2, 3, 4), np.float32)), td.jit(attend, device=device)
    assert_close(f(x, np.array(2)), functional.scaled_dot_product_attention(x[:, :, 2:], x, x), 1e-4)
    with pytest.raises(RunError, match="outside a cache of length 3"):
        f(x, np.array(3))


@pytest.mark.full
@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_distilgpt2_gives_the_tokens_of_transformers(device):
    from transformers import AutoModelForCausalLM

    (model, tokenizer), theirs = gpt2.pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    write = gpt2.writer(model, 20, device)
    for prompt in ("The first computer was built", "Rain"):
        ids = torch.tensor([tokenizer.encode(prompt).ids])
        assert write(ids).tolist() == theirs.generate(ids, max_new_tokens=20, do_sample=False).tolist()
