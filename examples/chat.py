"""Chats with a language model on the simulated chip. One binary reads each message and then writes the answer.

The default is SmolLM2-135M-Instruct (Hugging Face, Apache 2.0 licence), a download of 270 MB. Needs transformers.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import tandem as td


class Step(torch.nn.Module):
    """Takes new tokens and the key-value cache, and returns the likeliest next token and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def advance(self, tokens, cache):
        past = transformers.DynamicCache([(layer[:1], layer[1:]) for layer in cache])
        logits = self.model(tokens, past_key_values=past, logits_to_keep=1).logits
        return logits, torch.stack([torch.cat([x.keys, x.values]) for x in past.layers])

    def forward(self, tokens, cache):
        logits, cache = self.advance(tokens, cache)
        return {"token": logits.argmax(), "cache": cache}


def compiled(model, room, device="sim", chip=None, dtype="bf16"):
    config, dynamic = model.config, torch.export.Dim.DYNAMIC
    cache = torch.zeros(config.num_hidden_layers, 2, config.num_key_value_heads, 7, config.head_dim)
    example, shapes = (torch.zeros(1, 5, dtype=torch.int64), cache), ({1: dynamic}, {3: dynamic})
    program = torch.export.export(Step(model), example, dynamic_shapes=shapes)
    return td.load(program, device=device, chip=chip, dtype=dtype, dims={"tokens_1": (1, room), "cache_3": (0, room)})


class Conversation:
    def __init__(self, step):
        self.step, self.known = step, []
        self.cache = np.zeros([size if isinstance(size, int) else 0 for size in step.signature.inputs[1].shape])
        self.room = min(dim.max for dim in step.signature.dims)

    def extend(self, text):
        """Yields each token that follows the text, and its cycles. A prefix that is cached is not prefilled again."""
        kept = next(i for i, token in enumerate(text) if i + 1 == len(text) or self.known[i : i + 1] != [token])
        self.known, self.cache, fresh = text[:kept], np.asarray(self.cache)[..., :kept, :], text[kept:]
        while len(self.known) + len(fresh) <= self.room:
            token, self.cache = self.step([fresh], self.cache).values()
            self.known, count, fresh = self.known + fresh, len(fresh), [token.item()]
            yield token.item(), count, self.step.stats.cycles


def answer(conversation, tokenizer, messages, limit):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reply, shown, costs = [], "", []
    for token, *cost in conversation.extend(text):
        reply.append(token)
        costs.append(cost)
        whole = tokenizer.decode(reply, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        print(whole[len(shown) :], end="", flush=True)
        shown = whole
        if token == tokenizer.eos_token_id or len(reply) >= limit:
            break
    if not costs:
        sys.exit(f"The conversation has {len(text)} tokens, and the binary has room for {conversation.room}")
    (count, cycles), later = costs[0], [cycles for _, cycles in costs[1:]]
    print(f"\n  prompt: {count} tokens, {cycles // count:,} cycles a token")
    if later:
        print(f"  decoding: {len(later)} tokens, {sum(later) // len(later):,} cycles a token")
    return shown


def main(messages, name, binary, chip, room, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    binary = binary or Path(f"{Path(name).name}.tdm")
    if not binary.exists():
        print(f"Compiling {binary}, which later runs open as it is")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        compiled(model, room, chip=chip).save(binary)
    conversation, said = Conversation(td.load(binary, chip=chip)), []
    if not messages:
        print("Type a message on each line, and Ctrl-D to end")
    for message in messages or sys.stdin:
        said.append({"role": "user", "content": message.strip()})
        said.append({"role": "assistant", "content": answer(conversation, tokenizer, said, count)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="*", help="by default, the lines that you type")
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of Llama's family")
    parser.add_argument("--binary", type=Path, help="by default the model's name, with .tdm")
    parser.add_argument("--chip")
    parser.add_argument("--room", type=int, default=512, help="the most tokens of a conversation, in a new binary")
    parser.add_argument("--count", type=int, default=64, help="the most tokens of an answer")
    main(**vars(parser.parse_args()))
