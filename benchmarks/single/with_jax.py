"""The training workloads in JAX, each as one `scan`."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.single.workloads import ADAM_RATE, HEADS, RATE, Lstm


def warm_up():
    jax.device_put(np.zeros(1)).block_until_ready()


def _encoder(work, weights, x, key):
    keys = iter(jax.random.split(key, 4 * work.layers)) if work.dropout else None

    def drop(x):
        return (
            jnp.where(jax.random.bernoulli(next(keys), 1 - work.dropout, x.shape), x / (1 - work.dropout), 0)
            if keys
            else x
        )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        return (
            x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    for i in range(work.layers):
        parts = (x @ weights[f"{i}.self_attn.in_proj_weight"].T).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = parts.transpose(2, 0, 3, 1, 4)
        attended = (drop(jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5)) @ v).swapaxes(1, 2).reshape(x.shape)
        x = norm(x + drop(attended @ weights[f"{i}.self_attn.out_proj.weight"].T), f"{i}.norm1")
        x = norm(x + drop(linear(drop(jax.nn.relu(linear(x, f"{i}.linear1"))), f"{i}.linear2")), f"{i}.norm2")
    return x


def _lstm(work, weights, x, key):
    def advance(state, given):
        i, f, g, o = jnp.split(given + state[0] @ weights["weight_hh_l0"].T + weights["bias_hh_l0"], 4, -1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return jax.lax.scan(advance, (jnp.zeros_like(x[0]),) * 2, x @ weights["weight_ih_l0"].T + weights["bias_ih_l0"])[1]


def trainer(work, weights, x, y):
    model = _lstm if isinstance(work, Lstm) else _encoder

    @jax.jit
    def train(state, x, y):
        def step(state, _):
            weights, means, squares, count = state
            key, count = jax.random.fold_in(jax.random.key(0), count), count + 1
            loss, gradients = jax.value_and_grad(lambda w: jnp.mean((model(work, w, x, key) - y) ** 2))(weights)
            if not work.adam:
                return (jax.tree.map(lambda w, g: w - RATE * g, weights, gradients), {}, {}, count), loss
            means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
            squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
            steps = jax.tree.map(
                lambda m, v: m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8), means, squares
            )
            return (jax.tree.map(lambda w, s: w - ADAM_RATE * s, weights, steps), means, squares, count), loss

        return jax.lax.scan(step, state, length=work.steps)

    zeros = {name: np.zeros_like(x) for name, x in weights.items() if work.adam}
    state, x, y = jax.device_put(((weights, zeros, zeros, np.int32(0)), x, y))

    def run():
        nonlocal state
        state, losses = train(state, x, y)
        return np.asarray(losses), None

    return run
