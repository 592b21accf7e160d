"""Continues a text with a pretrained GPT-2. The prompt, the cache and the sampling loop are one compiled program.

The default is distilgpt2 (Hugging Face, Apache 2.0 licence), a download of 350 MB.
"""

import argparse
import json
import sys

from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tandem as td
from tandem import nn
from tandem.model import locate


class Block(nn.Module):
    def __init__(self, width, heads):
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn, self.mlp = nn.Module(), nn.Module()
        self.attn.c_attn, self.attn.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp.c_fc, self.mlp.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, cache, start):
        batch, count, width = x.shape
        parts = self.attn.c_attn(self.ln_1(x)).reshape(batch, count, 3, self.heads, width // self.heads)
        attended = cache.attend(*(td.swapaxes(parts[:, :, i], 1, 2) for i in range(3)), start)
        x = x + self.attn.c_proj(td.swapaxes(attended, 1, 2).reshape(x.shape))
        return x + self.mlp.c_proj(td.gelu(self.mlp.c_fc(self.ln_2(x)), "tanh"))


class GPT2(nn.Module):
    def __init__(self, n_layer, n_head, n_embd, n_positions, vocab_size, **_):
        self.wte, self.wpe = nn.Embedding(vocab_size, n_embd), nn.Embedding(n_positions, n_embd)
        self.h, self.ln_f = nn.ModuleList(Block(n_embd, n_head) for _ in range(n_layer)), nn.LayerNorm(n_embd)

    def decoder(self, batch, length):
        """Returns the model function for `td.generate`, with empty key-value caches of this length."""
        width, dtype = self.wte.weight.shape[1], self.wte.weight.dtype
        caches = [nn.KeyValueCache(batch, block.heads, length, width // block.heads, dtype) for block in self.h]

        def decode(tokens, start):
            x = self.wte(tokens) + td.narrow(self.wpe.weight, 0, start, tokens.shape[1])
            for block, cache in zip(self.h, caches, strict=True):
                x = block(x, cache, start)
            return nn.functional.linear(self.ln_f(x), self.wte.weight)

        return decode


def pretrained(name):
    """Loads a checkpoint. It holds each layer's matrices as [in, out], and `nn.Linear` as [out, in]."""
    model = GPT2(**json.loads(locate(f"hf:{name}/config.json").read_bytes()))
    saved = {
        key.removeprefix("transformer."): x for key, x in load_file(locate(f"hf:{name}/model.safetensors")).items()
    }
    model.load_state_dict({key: saved[key].T if key.startswith("h.") else saved[key] for key in model.state_dict()})
    return model, Tokenizer.from_file(str(locate(f"hf:{name}/tokenizer.json")))


def writer(model, count, device=None, mode=None, **sampling):
    """Returns a compiled function that takes a prompt of any length that fits, and gives the whole text."""

    def write(prompt):
        return td.generate(model.decoder(1, prompt.shape[1] + count), prompt, count, **sampling)

    length = td.Dim("length", min=1, max=min(64, model.wpe.weight.shape[0] - count))
    return td.jit(write, device=device, mode=mode, dims={"prompt": {1: length}})


def main(prompt, name, count, device, mode, seed, **sampling):
    model, tokenizer = pretrained(name)
    td.random.seed(seed)
    ids, stream, room = tokenizer.encode(prompt).ids, DecodeStream(skip_special_tokens=True), len(model.wpe.weight)
    if not (1 <= len(ids) <= 64 and 0 <= count <= room - len(ids)):
        sys.exit(f"The prompt must have 1 to 64 tokens, and the whole text at most {room}")

    def show(tokens):
        print(stream.step(tokenizer, int(tokens[0])) or "", end="", flush=True)

    write = writer(model, count, device, mode, stop=tokenizer.token_to_id("<|endoftext|>"), report=show, **sampling)
    print(prompt, end="", flush=True)
    write([ids])
    print(f"\n\nlaunches: {write.stats.launches}", *[f"cycles: {write.stats.cycles}"] * bool(write.stats.cycles))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first computer was built", help="1 to 64 tokens")
    parser.add_argument("--name", default="distilbert/distilgpt2")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--device")
    parser.add_argument("--mode", choices=["auto", "single", "graph"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="with a temperature")
    parser.add_argument("--top-p", type=float, help="with a temperature")
    main(**vars(parser.parse_args()))
