"""The training workloads in tinygrad, each step under its JIT."""

from tinygrad import Tensor, TinyJit, nn
from tinygrad.helpers import Context

from benchmarks.single.workloads import ADAM_RATE, HEADS, RATE, Lstm

_LOGGED = 100
"""Steps whose losses are read back. That waits for the device, so only the first call does it."""


def warm_up():
    Tensor([0.0]).realize().numpy()


def _encoder(work, weights, x):
    def linear(x, name):
        return x.linear(weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(x, name):
        return x.layernorm() * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    for i in range(work.layers):
        parts = (x @ weights[f"{i}.self_attn.in_proj_weight"].T).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = (parts[:, :, j].transpose(1, 2) for j in range(3))
        attended = q.scaled_dot_product_attention(k, v, dropout_p=work.dropout).transpose(1, 2).reshape(x.shape)
        x = norm(x + (attended @ weights[f"{i}.self_attn.out_proj.weight"].T).dropout(work.dropout), f"{i}.norm1")
        hidden = linear(x, f"{i}.linear1").relu().dropout(work.dropout)
        x = norm(x + linear(hidden, f"{i}.linear2").dropout(work.dropout), f"{i}.norm2")
    return x


def _lstm(work, weights, x):
    given, outputs = x.linear(weights["weight_ih_l0"].T, weights["bias_ih_l0"]), []
    hidden = cell = x[0].zeros_like()
    for t in range(work.length):
        i, f, g, o = (given[t] + hidden.linear(weights["weight_hh_l0"].T, weights["bias_hh_l0"])).chunk(4, -1)
        cell = (f.sigmoid() * cell + i.sigmoid() * g.tanh()).contiguous().contiguous_backward()
        outputs.append(hidden := (o.sigmoid() * cell.tanh()).contiguous().contiguous_backward())
    return Tensor.stack(*outputs)


def trainer(work, weights, x, y):
    model = _lstm if isinstance(work, Lstm) else _encoder
    weights, x, y = {name: Tensor(x).realize() for name, x in weights.items()}, Tensor(x).realize(), Tensor(y).realize()
    parameters, losses = list(weights.values()), []
    optimizer = nn.optim.Adam(parameters, ADAM_RATE) if work.adam else nn.optim.SGD(parameters, RATE)

    @TinyJit
    def step():
        optimizer.zero_grad()
        loss = (model(work, weights, x) - y).square().mean().backward()
        return loss.realize(*optimizer.schedule_step())

    def run():
        with Context(TRAINING=1):
            for _ in range(work.steps):
                loss = step()
                if len(losses) < _LOGGED:
                    losses.append(loss.item())
        loss.item()
        return losses, None

    return run
