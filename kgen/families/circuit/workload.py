"""The circuit that is timed: synthetic, at the size of Qwenputer's published RISC-V circuit.

With 2,918 dims it has 20 sublayers and 888,921 weights, and each sublayer reads the one before.
Its sums are exact for 60 steps, after which a decaying row may underflow.
"""

import functools
import random
from collections.abc import Sequence

from kgen.families.circuit import building
from kgen.families.circuit.building import ONE, Channel, Fields, Head, Keys, Row
from kgen.families.circuit.parameters import CircuitParameters


@functools.lru_cache(maxsize=2)
def random_circuit(parameters: CircuitParameters, scale: int = 1, seed: int = 0) -> Fields:
    """`scale` multiplies the units and the heads."""
    draw = _Draw(parameters, seed)
    free = range(draw.bits.stop, parameters.hidden_size)
    count = min(20, len(free))
    width = len(free) // count
    # Too many terms for one dim would make its sum inexact.
    units, heads = scale * min(5400, 40 * width), scale * min(32, 2 + width // 8 * 2)
    small, sublayers = list(draw.bits), []
    for number in range(count):
        writes = free[number * width : (number + 1) * width]
        if number % 5 in (1, 3):
            sublayers.append(draw.heads(small, writes, heads, decays=number == 1))
        else:
            sublayers.append(draw.ffn(range(1, writes.start), writes, units))
            small += writes
    return {"dims": parameters.hidden_size, "sublayers": sublayers}


class _Draw:
    def __init__(self, parameters: CircuitParameters, seed: int) -> None:
        self._parameters, self._random = parameters, random.Random(seed)
        self.bits = range(1, 1 + min(64, parameters.hidden_size // 2))

    def ffn(self, reads: range, writes: range, count: int) -> Fields:
        choice, randint = self._random.choice, self._random.randint
        units = []
        for _ in range(count // 2):
            width = 40 if self._random.random() < 0.02 else randint(2, 12)
            b = [(dim, choice((-1, 1, 2))) for dim in self._some(reads, width)]
            a = [(dim, 1) for dim in self._some(self.bits, randint(1, 2))]
            units += building.clipped(a, b, choice((-1.0, 1.0)), choice(writes))
        return building.ffn(units)

    def heads(self, reads: Sequence[int], writes: range, count: int, decays: bool) -> Fields:
        p, choice = self._parameters, self._random.choice
        keys = [self._keys(ignored_bits=0 if decays else 1) for _ in range(count // 2)]
        drawn = []
        for _ in range(count):
            v = [
                [(self._lag() + dim, 1) for dim in self._some(reads, 3)]
                for _ in range(min(16, p.head_dim - 2))
            ]
            z = [[(choice(self.bits), 1)] for _ in v]
            a = [(dim, p.half_decay) for dim in self._some(self.bits, 2)] if decays else []
            b = [(choice(self.bits), 1)] if self._random.random() < 0.5 else []
            drawn.append((v, z, a, b))

        values = []
        for number, (v, z, a, b) in enumerate(drawn):
            odim = [choice(writes) for _ in range(p.head_dim)][2:]
            data = [Channel(v[c], z[c], odim[c], 1.0) for c in range(len(v))]
            nrows = p.head_dim if decays and number < 2 else 0
            channels = [*building.ballast(p.head_dim), *data]
            values.append(Head(number // 2, channels, a, b, float(not b), nrows))
        return building.heads(p.head_dim, 1 if decays else 2, keys, values)

    def _keys(self, ignored_bits: int) -> Keys:
        """Write at an address, and read at what it was some steps ago."""
        address = self._some(self.bits, self._parameters.head_dim.bit_length() - 1)
        lag = self._lag()
        earlier = [lag + dim for dim in address[: len(address) - ignored_bits]]
        return Keys(self._decoder(earlier), self._decoder(address))

    def _decoder(self, bits: Sequence[int]) -> dict[int, Row]:
        """Rows that are 1 where the low bits of their number match the input."""
        rows: dict[int, Row] = {}
        for number in range(self._parameters.head_dim):
            signs = [(dim, 1 if number >> place & 1 else -1) for place, dim in enumerate(bits)]
            rows[number] = [*signs, (ONE, 1 - sum(sign > 0 for _, sign in signs))]
        return rows

    def _lag(self) -> int:
        return self._random.randrange(self._parameters.lags + 1) * self._parameters.hidden_size

    def _some(self, dims: Sequence[int], count: int) -> list[int]:
        return self._random.sample(dims, min(count, len(dims)))
