"""Convolutional networks of the kinds that run at the edge, with seeded weights, at the sizes of their papers."""

import torch
import transformers
from torch import nn


def _unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Ronneberger's U-Net with padded convolutions and batch norm."""

    def __init__(self, widths=(32, 64, 128, 256), classes=2):
        super().__init__()

        def pair(inputs, outputs):
            return nn.Sequential(*(_unit(x, outputs, 3, activation=nn.ReLU) for x in (inputs, outputs)))

        self.down = nn.ModuleList(map(pair, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * x, x, 2, 2) for x in widths[-2::-1])
        self.up = nn.ModuleList(pair(2 * x, x) for x in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class _Stage(nn.Module):
    """A cross-stage partial block: half of the channels go through bottlenecks, and every step is concatenated."""

    def __init__(self, inputs, outputs, count=1, residual=False):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = _unit(inputs, outputs), _unit((2 + count) * half, outputs)
        self.steps = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(count))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]) if self.residual else step(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """A detector with the layers and the widths of YOLOv8n, up to its raw predictions."""

    def __init__(self, classes=80):
        super().__init__()
        self.stem = _unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(x // 2, x, 3, 2), _Stage(x, x, count, residual=True))
            for x, count in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.widen = _unit(256, 128), _unit(512, 256)
        self.neck = nn.ModuleList(map(_Stage, (384, 192, 192, 384), (128, 64, 128, 256)))
        self.shrink = nn.ModuleList(_unit(x, x, 3, 2) for x in (64, 128))
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Sequential(_unit(x, y, 3), _unit(y, y, 3), nn.Conv2d(y, y, 1)) for y in (64, classes))
            for x in (64, 128, 256)
        )

    def forward(self, x):
        def doubled(x):
            return nn.functional.interpolate(x, scale_factor=2)

        x = self.stem(x)
        _, fine, middle, coarse = (x := stage(x) for stage in self.stages)
        pooled = [self.narrow(coarse)]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pooled, 1))
        middle = self.neck[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.neck[1](torch.cat([doubled(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.shrink[1](middle), coarse], 1))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([torch.cat([head(x) for head in heads], 1).flatten(2) for heads, x in levels], 2)


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def _mobilenet():
    return _Logits(transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1001)))


def _convnext(widths, depths):
    config = transformers.ConvNextConfig(hidden_sizes=widths, depths=depths, layer_scale_init_value=0.5)
    config.num_labels = 1000
    return _Logits(transformers.ConvNextForImageClassification(config))


NETWORKS = {
    "MobileNetV2": (_mobilenet, 224),
    "ConvNeXt-atto": (lambda: _convnext([40, 80, 160, 320], [2, 2, 6, 2]), 224),
    "ConvNeXt-tiny": (lambda: _convnext([96, 192, 384, 768], [3, 3, 9, 3]), 224),
    "U-Net": (UNet, 128),
    "YOLOv8n": (Yolo, 320),
}
"""Each network's constructor, and the side of its image."""


@torch.no_grad()
def exported(build, side):
    """Returns a network's program, an image and its result. Its batch norms have the statistics of such images."""
    torch.manual_seed(0)
    model = build().train()
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model(torch.randn(2, 3, side, side))
    image = torch.randn(1, 3, side, side)
    return torch.export.export(model.eval(), (image,)), image.numpy(), model(image).numpy()
