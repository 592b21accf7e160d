"""Trains a convolutional network on handwritten digits. An epoch is one call of one compiled program.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, CC BY 4.0).
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import tandem as td
from tandem import nn
from tandem.data import DataLoader, TensorDataset


def train(device=None, epochs=6):
    td.random.seed(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    test, rest = np.split(np.random.default_rng(0).permutation(len(images)), [len(images) // 5])
    loader = DataLoader(TensorDataset(images[rest], labels[rest]), batch_size=32, shuffle=True)

    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = td.optim.Adam(model.parameters(), lr=5e-3)
    schedule = td.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    def loss_of(model, images, labels):
        return nn.functional.cross_entropy(model(images), labels)

    def step(batch, total):
        loss, gradients = td.value_and_grad(loss_of)(model, *batch)
        optimizer.step(gradients)
        schedule.step()
        return total + loss

    run_epoch = td.jit(lambda: td.for_each(loader, step, 0.0) / len(loader), device=device)
    accuracy_on = td.jit(lambda images, labels: td.mean(model(images).argmax(1) == labels), device=device)
    for epoch in range(1, epochs + 1):
        model.train()
        loss = run_epoch()
        model.eval()
        accuracy = accuracy_on(images[test], labels[test]).item()
        cycles = f", {run_epoch.stats.cycles:,} cycles" if run_epoch.stats.cycles else ""
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.1%}{cycles}", flush=True)
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--epochs", type=int, default=6)
    train(**vars(parser.parse_args()))
