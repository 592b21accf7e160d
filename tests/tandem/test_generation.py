"""Sampling, and generation with a cache against a model that reads the whole text at each step."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tandem as td
from examples import gpt2
from tandem.errors import ProgramError
from tests.support import run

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
    report = td.Receiver((seen := []).append)
    tokens = run(device, lambda x: td.generate(counting, x, 20, stop=5, report=report), np.array([[0, 3], [0, 1]]))
    assert tokens.tolist() == [[0, 3, 4, 5, 5, 5], [0, 1, 2, 3, 4, 5]]
    assert np.transpose(seen).tolist() == tokens[:, 2:].tolist()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 2], {}, "batch, length"),
        (np.zeros((1, 0), int), {}, "at least one token"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": 1, "top_p": 0}, "top_p"),
    ],
)
def test_mistakes(prompt, options, message):
    with pytest.raises(ProgramError, match=message):
        td.generate(counting, prompt, 3, **options)


CONTINUATIONS = {
    "The first computer was built": "287 262 2739 7169 82 13 632 373 257 3644 326 373 3562 284 307 973 329 262 2422 11",
    "Rain": "383 717 640 314 2497 257 2008 286 257 582 287 257 27181 11 314 373 11472 13 679 373",
}
"""From `generate(do_sample=False)` of transformers 5.27, which cannot be installed beside our tokenizers."""


@pytest.mark.full
@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_distilgpt2_gives_the_tokens_of_transformers(device):
    model, tokenizer = gpt2.pretrained("distilbert/distilgpt2")
    write = gpt2.writer(model, 20, device)
    for prompt, expected in CONTINUATIONS.items():
        assert write([tokenizer.encode(prompt).ids])[0, -20:].tolist() == list(map(int, expected.split()))
