"""The workloads in Tandem."""

import numpy as np

import tandem as td
from benchmarks.single.workloads import ADAM_RATE, HEADS, RATE, Lstm
from examples.gpt2 import GPT2
from tandem import nn


def warm_up():
    td.asarray([0], device="cuda").numpy()


def _encoder_layer(work):
    layer = nn.TransformerEncoderLayer(work.width, HEADS, work.hidden, work.dropout, batch_first=True)
    layer.self_attn = nn.MultiheadAttention(work.width, HEADS, work.dropout, bias=False, batch_first=True)
    return layer


def training(work, weights, mode):
    recurrent = isinstance(work, Lstm)
    layers = () if recurrent else (_encoder_layer(work) for _ in range(work.layers))
    model = nn.LSTM(work.width, work.width) if recurrent else nn.Sequential(*layers)
    model.load_state_dict(weights)
    optimizer = td.optim.Adam(model.parameters(), ADAM_RATE) if work.adam else td.optim.SGD(model.parameters(), RATE)

    @td.jit(device="cuda", mode=mode)
    def train(x, y):
        def step(i, losses):
            loss = td.value_and_grad(lambda model: nn.functional.mse_loss(model(x)[0] if recurrent else model(x), y))
            losses[i], gradients = loss(model)
            optimizer.step(gradients)
            return losses

        return td.for_loop(work.steps, step, td.zeros(work.steps))

    return train


def trainer(work, weights, x, y, mode):
    train, x, y = training(work, weights, mode), td.asarray(x, device="cuda"), td.asarray(y, device="cuda")
    return lambda: (train(x, y).numpy(), train.stats.launches)


def narrow_gpt2(work, weights):
    model = GPT2(work.layers, work.heads, work.width, 1024, work.vocabulary)
    for name, module in model.named_modules():
        for key in ("weight", "bias"):
            if (array := weights.get(f"{name}.{key}")) is not None:
                setattr(module, key, nn.Parameter(array.astype(td.bfloat16)))
    return model


def decoder(work, weights, text, mode):
    """A function that decodes, and the logits after each token of `text`, from the same loop."""
    model = narrow_gpt2(work, weights)
    write = td.jit(lambda x: td.generate(model.decoder(1, work.steps), x, work.steps), device="cuda", mode=mode)

    @td.jit(device="cuda", mode=mode)
    def follow(text):
        decode, logits = model.decoder(1, work.steps), td.zeros((work.steps, work.vocabulary))

        def forced(tokens, start):
            logits[start] = (found := decode(td.narrow(text, 1, start, 1), start))[0, 0]
            return found

        td.generate(forced, text[:, :1], work.steps)
        return logits

    return lambda: (write(text[:, :1]).numpy(), write.stats.launches), lambda: np.asarray(follow(text))
