"""Random convolutional networks with odd sizes, written once for Tandem and for PyTorch in float64."""

import numpy as np
import torch

import tandem as td
from tandem.compiler.composites.resize import LINEAR, Points, Ratio
from tandem.importers.sampling import filtered, nearest
from tests.support import Chooser


class Tandem:
    F, constant, permute = td.nn.functional, staticmethod(np.float32), staticmethod(td.permute_dims)

    @staticmethod
    def upsample(x, factor):
        for axis in (2, 3):
            x = nearest(x, axis, Points(Ratio(0), Ratio(1, factor), factor * x.shape[axis]), "floor")
        return x

    @staticmethod
    def bilinear(x, sizes):
        for axis, size in enumerate(sizes, 2):
            x = filtered(x, axis, Points.centred(Ratio(x.shape[axis], size), size), LINEAR, Ratio(1), within=False)
        return x

    @staticmethod
    def join(parts):
        return td.concat(parts, axis=1)


class Torch:
    F, constant, permute = torch.nn.functional, staticmethod(torch.tensor), staticmethod(torch.permute)

    @staticmethod
    def upsample(x, factor):
        return torch.nn.functional.interpolate(x, scale_factor=factor)

    @staticmethod
    def bilinear(x, sizes):
        return torch.nn.functional.interpolate(x, sizes, mode="bilinear")

    @staticmethod
    def join(parts):
        return torch.cat(parts, 1)


class Network:
    """Each call makes the same choices and the same weights, with the operators of one library."""

    def __init__(self, seed, side=24, channels=(1, 3, 5, 8, 16, 20, 32, 48)):
        self.seed, self.widths = seed, channels
        choose = Chooser(seed)
        self.shape = choose([1, 1, 1, 2, 3]), choose(channels), choose.randint(1, side), choose.randint(1, side)

    def image(self):
        return np.random.default_rng(self.seed).standard_normal(self.shape, np.float32)

    def expected(self, x):
        return [y.numpy() for y in self(torch.tensor(x, dtype=torch.float64), Torch)]

    def __call__(self, x, library=Tandem):
        self.choose, self.rng, self.L, self.F = Chooser(self.seed), np.random.default_rng(self.seed), library, library.F
        steps = [
            *[self.conv, self.depthwise, self.activation, self.residual] * 2,
            *(self.grouped, self.transposed, self.pool, self.branches, self.pyramid, self.norm, self.excite),
            *(self.shuffle, self.padded, self.affine, self.half, self.resize, self.interleave, self.widen, self.crop),
        ]
        self.stays_in_integers, values = True, [self.conv(x)]
        for _ in range(self.choose.randint(1, 6)):
            values.append(self.choose(steps)(values[-1]))
        last = self.choose([self.conv, self.classifier, self.activation])(values[-1])
        return [last, *self.choose.sample(values, self.choose([0, 0, 1]))]

    def weights(self, *shape, terms=1):
        return self.L.constant(self.rng.standard_normal(shape) / np.sqrt(terms))

    def conv(self, x, outputs=None, groups=1, keeps_size=False, sizes=(1, 1, 2, 3, 3, 5)):
        choose, inputs = self.choose, int(x.shape[1]) // groups
        outputs, size = outputs or choose(self.widths), [choose(sizes) | keeps_size for _ in range(2)]
        stride, dilation = ([1 if keeps_size else choose([1, 1, 1, 2, 3]) for _ in range(2)] for _ in range(2))
        reach = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        least = [max(r - int(n) + 1, 0) // 2 for r, n in zip(reach, x.shape[2:], strict=True)]
        padding = [
            r // 2 if keeps_size else choose.randint(p, max(p, r // 2 + 1)) for r, p in zip(reach, least, strict=True)
        ]
        weight = self.weights(outputs, inputs, *size, terms=inputs * size[0] * size[1])
        bias = self.weights(outputs) if choose([0, 1, 1]) else None
        return self.F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def depthwise(self, x):
        channels = int(x.shape[1])
        return self.conv(x, channels * self.choose([1, 1, 1, 2]), channels, sizes=(1, 3, 3, 3, 5, 7, 11))

    def grouped(self, x):
        groups = self.choose([n for n in (1, 2, 3, 4, 5, 8) if x.shape[1] % n == 0])
        return self.conv(x, groups * self.choose([1, 3, 4, 8, 16]), groups)

    def transposed(self, x):
        size, stride, inputs = self.choose([2, 3, 4]), self.choose([1, 2, 2]), int(x.shape[1])
        weight = self.weights(inputs, outputs := self.choose(self.widths), size, size, terms=inputs * size)
        return self.F.conv_transpose2d(x, weight, self.weights(outputs), stride, (size - 1) // 2, stride - 1)

    def padded(self, x):
        return self.conv(self.F.pad(x, [self.choose.randint(0, 2) for _ in range(4)]))

    def activation(self, x):
        return self.choose([self.F.relu, self.F.silu, self.F.gelu, self.F.tanh, lambda x: x.clip(0, 2)])(x)

    def affine(self, x):
        return self.F.relu(x * self.weights(x.shape[1], 1, 1) + self.weights(x.shape[1], 1, 1))

    def residual(self, x):
        return x + self.conv(self.activation(self.conv(x, keeps_size=True)), int(x.shape[1]), keeps_size=True)

    def pool(self, x):
        size = min(self.choose([2, 3, 5]), *map(int, x.shape[2:]))
        arguments = size, self.choose([1, 2, size]), self.choose([0, size // 2])
        return self.choose([self.F.max_pool2d, self.F.avg_pool2d])(x, *arguments)

    def branches(self, x):
        return self.L.join([x, *(self.conv(x, keeps_size=True) for _ in range(self.choose([1, 2])))])

    def half(self, x):
        first = self.choose([0, 4, 16]) % int(x.shape[1])
        return x[:, first : first + self.choose([8, 16, 100])]

    def pyramid(self, x):
        factor, channels = self.choose([2, 2, 4]), int(x.shape[1])
        x = self.conv(x[:, :, :8, :8], keeps_size=True, outputs=channels)
        fine = self.F.conv_transpose2d(
            x, self.weights(channels, channels, factor, factor, terms=channels), None, factor
        )
        coarse = self.L.upsample(x, factor)
        return fine + coarse if self.choose([0, 1]) else self.conv(self.L.join([coarse, fine]))

    def shuffle(self, x):
        x, channels = self.conv(x, 4 * (count := self.choose([2, 4, 8]))), count
        batch, _, height, width = x.shape
        blocks, order = self.choose([((channels, 2, 2), (0, 1, 4, 2, 5, 3)), ((2, 2, channels), (0, 3, 4, 1, 5, 2))])
        x = self.L.permute(x.reshape((batch, *blocks, height, width)), order)
        return x.reshape((batch, channels, 2 * height, 2 * width))

    def resize(self, x):
        self.stays_in_integers = False
        sizes = [max(min(int(n * self.choose([2, 2, 4, 3, 1.4, 0.6])), 64), 1) for n in x.shape[2:]]
        return self.L.bilinear(x, sizes)

    def interleave(self, x):
        x = self.L.join([x, self.conv(x, int(x.shape[1]), keeps_size=True)])
        batch, channels, *sizes = x.shape
        return self.L.permute(x.reshape((batch, 2, channels // 2, *sizes)), (0, 2, 1, 3, 4)).reshape(x.shape)

    def widen(self, x):
        wider = self.F.pad(x, [0, 0, 0, 0, self.choose([0, 3]), self.choose([4, 21])], value=self.choose([0, 0.5]))
        return wider + self.conv(x, int(wider.shape[1]), keeps_size=True)

    def crop(self, x):
        return x[:, :, int(x.shape[2]) // 3 :, :: self.choose([1, 2])]

    def norm(self, x):
        self.stays_in_integers = False
        x = self.L.permute(x if x.shape[1] >= 8 else self.conv(x, 20), (0, 2, 3, 1))
        channels = int(x.shape[3])
        x = self.F.layer_norm(x, (channels,), self.weights(channels), self.weights(channels))
        x = self.F.linear(
            x, self.weights(outputs := self.choose(self.widths), channels, terms=channels), self.weights(outputs)
        )
        return self.L.permute(x, (0, 3, 1, 2))

    def excite(self, x):
        gate = self.conv(x.mean((2, 3), keepdims=True), int(x.shape[1]), keeps_size=True, sizes=[1])
        return x * self.F.sigmoid(gate)

    def classifier(self, x):
        return self.F.linear(x.mean((2, 3)), self.weights(10, x.shape[1], terms=int(x.shape[1])), self.weights(10))
