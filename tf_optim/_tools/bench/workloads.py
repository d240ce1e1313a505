"""The weights and gradients on which optimizers are timed."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    shapes: list[tuple[int, ...]]
    id_count: int | None = None  # makes the gradients sparse, with this many rows
    dtype: str = "float32"  # of the weights and gradients

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes))

    def weights(self) -> list[np.ndarray]:
        return _random(self.shapes, seed=0)

    def gradients(self) -> list[np.ndarray]:
        if self.id_count is None:
            return _random(self.shapes, seed=1)
        return _random([(self.id_count, *shape[1:]) for shape in self.shapes], seed=1)

    def ids(self) -> np.ndarray:
        return np.random.default_rng(2).integers(self.shapes[0][0], size=self.id_count)


def _random(shapes: list[tuple[int, ...]], seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [(random.random(shape, np.float32) - 0.5) * 0.1 for shape in shapes]


def _scaled(count: int, scale: float) -> int:
    return max(round(count * scale), 1)


def minilm(scale: float = 1) -> Workload:
    """A 6-layer, 384-wide encoder with a 30,522-word table: 100 tensors, 22.6M parameters."""
    width, inner = 384, 1536
    norm = [(width,), (width,)]
    attention = [(width, width), (width,)] * 4
    layer = [*attention, *norm, (width, inner), (inner,), (inner, width), (width,), *norm]
    tables = [(_scaled(30522, scale), width), (512, width)]
    return Workload([*tables, *norm, *layer * _scaled(6, scale)])


def resnet50(scale: float = 1) -> Workload:
    """Its kernels, and the gains and offsets of its norms: 161 tensors, 25.6M parameters."""
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        width = _scaled(width, scale**0.5)
        kernels.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    shapes = [shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])]
    return Workload([*shapes, (channels, 1000), (1000,)])


def mlp(scale: float = 1, width: int = 64) -> Workload:
    """Three square layers: six tensors."""
    width = _scaled(width, scale**0.5)
    return Workload([(width, width), (width,)] * 3)


def blocks(scale: float = 1) -> Workload:
    """The matrices of three transformer blocks."""
    d = _scaled(448, scale**0.5)
    return Workload([*[(d, d)] * 4, (d, 4 * d), (4 * d, d)] * 3)


def small_tensors(scale: float = 1) -> Workload:
    return Workload([(32, 32), (32,)] * _scaled(300, scale))


def table(scale: float = 1) -> Workload:
    return Workload([(_scaled(1_000_000, scale), 64)], id_count=4096)


def square(scale: float = 1) -> Workload:
    return Workload([(64 * _scaled(64, scale), 4096)])
