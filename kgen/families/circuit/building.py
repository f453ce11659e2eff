"""Builds circuits from rows of (index, weight), and the inputs that the test circuits expect."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Row = Sequence[tuple[int, float]]
Fields = dict[str, Any]  # a circuit, or one of its sublayers

ONE = 0  # the dim that holds the constant 1


def input_bits(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The constant 1, and a random bit in every other dim."""
    empty.bernoulli_(0.5, generator=generator)[..., ONE] = 1
    return empty


@dataclass(frozen=True)
class Unit:
    a: Row
    b: Row
    coef: float
    out: int


@dataclass(frozen=True)
class Channel:
    v: Row = ()
    z: Row = ()
    odim: int = 0
    ow: float = 0.0


@dataclass(frozen=True)
class Head:
    khead: int
    channels: Sequence[Channel]
    a: Row = ()
    b: Row = ()
    bconst: float = 1.0
    nrows: int = 0


@dataclass(frozen=True)
class Keys:
    """A key head. Rows that it leaves out are empty."""

    q: dict[int, Row] = field(default_factory=dict)
    k: dict[int, Row] = field(default_factory=dict)


def clipped(a: Row, b: Row, coef: float, out: int) -> list[Unit]:
    """Two units that add coef * a * clip(b, 0, 1), so that values stay small."""
    return [Unit(a, b, coef, out), Unit(a, [*b, (ONE, -1)], -coef, out)]


def ballast(head_dim: int) -> list[Channel]:
    """Channels 0 and 1 of a head whose norm is exactly 1 when it reads one row."""
    root = math.isqrt(head_dim)
    sizes = (root, 0) if root**2 == head_dim else (math.isqrt(head_dim // 2),) * 2
    return [Channel([(ONE, size)]) for size in sizes]


def ffn(units: Sequence[Unit]) -> Fields:
    return {
        "kind": "ffn",
        "a": _csr([unit.a for unit in units]),
        "b": _csr([unit.b for unit in units]),
        "coef": _floats(unit.coef for unit in units),
        "out": _integers(unit.out for unit in units),
    }


def heads(head_dim: int, qhot: int, keys: Sequence[Keys], values: Sequence[Head]) -> Fields:
    channels = [
        channel
        for head in values
        for channel in (*head.channels, *[Channel()] * (head_dim - len(head.channels)))
    ]
    return {
        "kind": "head",
        "qhot": qhot,
        "q": _csr([key.q.get(row, ()) for key in keys for row in range(head_dim)]),
        "k": _csr([key.k.get(row, ()) for key in keys for row in range(head_dim)]),
        "v": _csr([channel.v for channel in channels]),
        "z": _csr([channel.z for channel in channels]),
        "a": _csr([head.a for head in values]),
        "b": _csr([head.b for head in values]),
        "bconst": _floats(head.bconst for head in values),
        "odim": _integers(channel.odim for channel in channels),
        "ow": _floats(channel.ow for channel in channels),
        "khead": _integers(head.khead for head in values),
        "nrows": _integers(head.nrows for head in values),
    }


def count_weights(circuit: Fields) -> int:
    matrices = (m for s in circuit["sublayers"] for m in s.values() if isinstance(m, tuple))
    return sum(len(weight) for _, _, weight in matrices)


def _csr(rows: Sequence[Row]) -> tuple[torch.Tensor, ...]:
    return (
        _integers([0, *map(len, rows)]).cumsum(0, dtype=torch.int32),
        _integers(index for row in rows for index, _ in row),
        _floats(weight for row in rows for _, weight in row),
    )


def _integers(values: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def _floats(values: Iterable[float]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.float32)
