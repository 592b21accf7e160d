"""The workloads in PyTorch: a step under torch.compile, replayed as one CUDA graph.

`nn.LSTM` is cuDNN's hand-written kernels, which torch.compile leaves alone. The variant "cell" compiles its cell.
"""

import torch
from torch.nn import functional

from benchmarks.single.workloads import ADAM_RATE, HEADS, RATE, Lstm


def warm_up():
    import torch._inductor.compile_fx

    torch.backends.cudnn.allow_tf32 = False
    torch.zeros(1).cuda().cpu()


def _captured(step, state):
    """A function that replays a step. The runs that must come before a capture leave the state as it was."""
    before, stream, graph = [x.detach().clone() for x in state], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    with torch.no_grad():
        torch._foreach_copy_(state, before)
    graph.step = step  # A graph does not keep the tensors that it reads alive.
    return graph.replay


def _linear(weights, x, name):
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _norm(weights, x, name):
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def _encoder(work, weights, x):
    def drop(x):
        return functional.dropout(x, work.dropout) if work.dropout else x

    for i in range(work.layers):
        q, k, v = (x @ weights[f"{i}.self_attn.in_proj_weight"].T).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = (drop((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)) @ v).transpose(1, 2).flatten(2)
        x = _norm(weights, x + drop(_linear(weights, attended, f"{i}.self_attn.out_proj")), f"{i}.norm1")
        hidden = drop(_linear(weights, x, f"{i}.linear1").relu())
        x = _norm(weights, x + drop(_linear(weights, hidden, f"{i}.linear2")), f"{i}.norm2")
    return x


def _cell(weights, projected, h, c):
    i, f, g, o = (projected + functional.linear(h, weights["weight_hh_l0"], weights["bias_hh_l0"])).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _unrolled(cell, weights, x):
    states = [(torch.zeros_like(x[0]), torch.zeros_like(x[0]))]
    for projected in functional.linear(x, weights["weight_ih_l0"], weights["bias_ih_l0"]):
        states.append(cell(weights, projected, *states[-1]))
    return torch.stack([h for h, _ in states[1:]])


def trainer(work, weights, x, y, variant=None):
    weights, x, y = (
        {name: torch.tensor(x).cuda() for name, x in weights.items()},
        torch.tensor(x).cuda(),
        torch.tensor(y).cuda(),
    )
    if variant == "cell":
        cell = torch.compile(_cell, fullgraph=True)
        loss_of = lambda: functional.mse_loss(_unrolled(cell, weights, x), y)  # noqa: E731
    elif isinstance(work, Lstm):
        (lstm := torch.nn.LSTM(work.width, work.width, device="cuda")).load_state_dict(weights)
        weights, loss_of = dict(lstm.named_parameters()), lambda: functional.mse_loss(lstm(x)[0], y)
    else:
        loss_of = torch.compile(lambda: functional.mse_loss(_encoder(work, weights, x), y), fullgraph=True)
    parameters = [x.requires_grad_() for x in weights.values()]
    means, squares = ([torch.zeros_like(x) for x in parameters] for _ in range(2))
    losses, count = torch.zeros(work.steps, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")

    @torch.compile(fullgraph=True)
    @torch.no_grad
    def update(loss, gradients):
        losses[count % work.steps] = loss
        count.add_(1)
        if not work.adam:
            return torch._foreach_add_(parameters, gradients, alpha=-RATE)
        for x, g, m, v in zip(parameters, gradients, means, squares, strict=True):
            m.lerp_(g, 0.1), v.lerp_(g * g, 0.001)
            x -= ADAM_RATE * m / (1 - 0.9**count) / ((v / (1 - 0.999**count)).sqrt() + 1e-8)
        return None

    def step():
        loss = loss_of()
        update(loss.detach(), torch.autograd.grad(loss, parameters))

    replay = _captured(step, [*parameters, *means, *squares, count])

    def run():
        for _ in range(work.steps):
            replay()
        return losses.cpu().numpy(), None

    return run


@torch.no_grad
def decoder(work, weights, text):
    weights = {name: torch.tensor(x).to("cuda", torch.bfloat16) for name, x in weights.items()}
    text, caches = torch.tensor(text).cuda(), weights["wte.weight"].new_zeros(2, work.heads, work.steps, 64)
    caches = [[half.clone() for half in caches] for _ in range(work.layers)]
    tokens, position, logits = text.new_zeros(work.steps + 1), text.new_zeros(1), torch.zeros(work.vocabulary).cuda()

    @torch.compile(fullgraph=True)
    def step():
        x = weights["wte.weight"][tokens[position]] + weights["wpe.weight"][position]
        seen = torch.arange(work.steps, device="cuda") <= position
        for i, (keys, values) in enumerate(caches):
            parts = _linear(weights, _norm(weights, x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = parts.view(3, work.heads, 1, -1)
            keys[:, position], values[:, position] = k, v
            attended = torch.where(seen, q @ keys.mT / 8, -torch.inf).softmax(-1) @ values
            x = x + _linear(weights, attended.view(1, -1), f"h.{i}.attn.c_proj")
            hidden = _linear(weights, _norm(weights, x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            x = x + _linear(weights, functional.gelu(hidden, approximate="tanh"), f"h.{i}.mlp.c_proj")
        logits.copy_(_linear(weights, _norm(weights, x, "ln_f"), "wte")[0])
        position.add_(1)
        tokens[position] = logits.argmax()

    replay = _captured(step, [position])

    def write():
        position.zero_()
        tokens[0] = text[0, 0]
        for _ in range(work.steps):
            replay()
        return tokens.cpu().numpy(), None

    def follow():
        position.zero_()
        found = []
        for i in range(work.steps):
            tokens[i] = text[0, i]
            replay()
            found.append(logits.clone())
        return torch.stack(found).cpu().numpy()

    return write, follow
