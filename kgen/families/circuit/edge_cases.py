"""A small circuit with everything that is awkward to execute, and sums that stay exact.

Its sublayers read dims that they write, and several write the same dims. Keys tie, rows are empty
or hundreds of terms long, states decay in part, and the last sublayer's norms have to round.
"""

import functools
import random
from collections.abc import Sequence
from dataclasses import replace

from kgen.families.circuit import building
from kgen.families.circuit.building import ONE, Channel, Fields, Head, Keys, Row, Unit
from kgen.families.circuit.parameters import CircuitParameters

_LONG = 300
_ALWAYS = ((ONE, 1),)


@functools.cache
def edge_case_circuit(parameters: CircuitParameters, seed: int = 0) -> Fields:
    draw = _Draw(parameters, seed)
    sublayers = [
        draw.gates(pairs=40),
        draw.decaying_heads(),
        draw.long_gates(),
        draw.gates_on_bits(),
        draw.rounding_heads(),
    ]
    return {"dims": parameters.hidden_size, "sublayers": sublayers}


def hollow_circuit(parameters: CircuitParameters) -> Fields:
    """Sublayers without units, heads or terms. Their histories still move."""
    size = parameters.head_dim
    sublayers = [
        building.ffn([]),
        building.heads(size, 1, [], []),
        building.ffn([Unit([], [], 1.0, 1)]),
        building.heads(size, 2 * size, [Keys()], [Head(0, [], nrows=size)]),
    ]
    return {"dims": parameters.hidden_size, "sublayers": sublayers}


class _Draw:
    def __init__(self, parameters: CircuitParameters, seed: int) -> None:
        self._parameters, self._random = parameters, random.Random(seed)
        last = parameters.hidden_size - 1
        dims = self._random.sample(range(1, last), min(last - 1, 20))
        self._bits, self._written = dims[: len(dims) // 2], [*dims[len(dims) // 2 :], last]
        self._any = self._bits + self._written

    def gates(self, pairs: int) -> Fields:
        lengths = (self._random.randrange(15) for _ in range(pairs))
        return building.ffn([unit for length in lengths for unit in self._gate(2, length)])

    def long_gates(self) -> Fields:
        """Each side of each width that the kernel pads a unit to, and far beyond."""
        lengths = [(0, 3), (2, 14), (2, 40), (2, 62), (1, 126), (2, _LONG), (_LONG, 1), (40, 40)]
        return building.ffn([unit for a, b in lengths for unit in self._gate(a, b)])

    def gates_on_bits(self) -> Fields:
        """Needs no other sublayer, so it can run first, but writes what others have written."""
        rows = ((self._row(self._bits, 2), self._row(self._bits, 3)) for _ in self._written)
        return building.ffn(
            [Unit(a, b, 0.5, out) for (a, b), out in zip(rows, self._written, strict=True)]
        )

    def decaying_heads(self) -> Fields:
        """Reading one row, the norm undoes a decay exactly."""
        p, (first, second, third, *_) = self._parameters, self._bits
        # None, one or both of two bits give the three factors.
        a = [(first, p.half_decay), (p.hidden_size + second, p.half_decay)]
        long_a = [*((dim, 0.0) for dim, _ in self._row(self._any, _LONG)), a[0]]
        long_b = [*[(first, 1), (first, -1)] * 20, (third, 1)]
        ballast = building.ballast(p.head_dim)
        values = [
            Head(1, ballast + self._data(self._written[:2], 2), a, nrows=p.head_dim),
            Head(0, ballast + self._data(self._written[-2:], 2), long_a, long_b, 0.0, nrows=3),
            Head(1, ballast + self._data(self._written[:1], _LONG), a, [(third, -1)], 2.0),
        ]
        return building.heads(p.head_dim, 1, [self._keys(_LONG), self._keys(3, _ALWAYS)], values)

    def rounding_heads(self) -> Fields:
        """Nothing here is exact but the sum of three rows, so each dim gets only one term."""
        ballast = [Channel([(ONE, 4099), *self._large(self._bits)]) for _ in range(2)]
        size = self._parameters.head_dim
        data = [  # large, so that adding them to x hides none of their bits
            replace(channel, v=[*self._large(self._bits), *channel.v], ow=99.9)
            for channel in self._data(self._written[: size - 2], 2)
        ]
        head = Head(0, ballast + data, b=_ALWAYS, bconst=0.0)
        return building.heads(size, 3, [self._keys(3, _ALWAYS)], [head])

    def _gate(self, a_length: int, b_length: int) -> list[Unit]:
        a = self._row(self._bits, a_length)
        b = self._row(self._any if a_length <= 2 else self._bits, b_length)
        return building.clipped(a, b, 1.0, self._random.choice(self._written))

    def _keys(self, longest: int, fallback: Row = ()) -> Keys:
        """A few addresses, so that reads meet writes, with sums of bits that often tie."""
        size = self._parameters.head_dim
        lengths = {0: 1, 2: 2, 3: 8, size // 2: longest, size - 1: 2}
        q, k = (
            {row: self._row(self._bits, length, lagged=True) for row, length in lengths.items()}
            for _ in range(2)
        )
        return Keys(q | {5: fallback}, k | {1: self._row(self._written, 1), 5: fallback})

    def _data(self, dims: Sequence[int], length: int) -> list[Channel]:
        reads = self._any if length <= 2 else self._bits
        rows = ((self._row(reads, length, lagged=True), self._row(self._bits, 4)) for _ in dims)
        return [
            Channel([*_ALWAYS, *v], [*_ALWAYS, *z], dim, -1.0)
            for (v, z), dim in zip(rows, dims, strict=True)
        ]

    def _large(self, dims: Sequence[int]) -> Row:
        return [(dim, self._random.randrange(999)) for dim in dims]

    def _row(self, dims: Sequence[int], length: int, lagged: bool = False) -> Row:
        p, choice = self._parameters, self._random.choice
        lags = [0, *range(p.lags + 1)] if lagged else [0]
        return [
            (choice(lags) * p.hidden_size + choice(dims), -1 if term % 2 else 1)
            for term in range(length)
        ]
