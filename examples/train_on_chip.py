"""A whole training run as one chip binary, started once: it asks for batches, reports losses, and stops by itself.

Run it from the repository's root as `python -m examples.train_on_chip --device rtl`.
"""

import argparse

import tandem as td
from examples.transformer import CharacterModel, loss_of, passages


def train(device="sim", chip="base", goal=3.2, show=print):
    td.random.seed(0)
    model, loader = CharacterModel(layers=1, width=64, context=16), passages(batch=2, context=16)
    optimizer = td.optim.Adam(model.parameters(), lr=1e-3)
    report = td.Receiver(lambda step, loss: show(f"step {step}: loss {loss:.7f}"))

    def step(state):
        loss, gradients = td.value_and_grad(loss_of)(model, *loader())
        optimizer.step(gradients)
        report(state["steps"] + 1, loss)
        return {"steps": state["steps"] + 1, "loss": loss}

    @td.jit(device=device, chip=chip)
    def run():
        return td.while_loop(lambda state: state["loss"] > goal, step, {"steps": 0, "loss": float("inf")})["steps"]

    steps = run().item()
    show(f"{steps} steps in {run.stats.cycles:,} cycles, from {run.stats.launches} start")
    return model, steps, run.stats


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["sim", "rtl"], default="sim")
    parser.add_argument("--chip", default="base")
    parser.add_argument("--goal", type=float, default=3.2, help="the loss to stop at")
    train(**vars(parser.parse_args()))
