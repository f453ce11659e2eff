"""The circuit in torch. It trusts its input, and never waits for the GPU."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kgen.families.circuit.parameters import CircuitParameters


class Reference:
    """The definition, with the entry point of a generated module."""

    def __init__(self, parameters: CircuitParameters) -> None:
        self.Executor = partial(Executor, parameters)


class Executor:
    def __init__(
        self,
        parameters: CircuitParameters,
        circuit: Mapping[str, Any],
        batch: int,
        device: torch.device | str,
    ) -> None:
        self._sublayers = [
            _Ffn(fields, device)
            if fields["kind"] == "ffn"
            else _Heads(parameters, fields, batch, device)
            for fields in circuit["sublayers"]
        ]
        self._memory = {
            f"{number}.{name}": tensor
            for number, sublayer in enumerate(self._sublayers)
            if isinstance(sublayer, _Heads)
            for name, tensor in (("history", sublayer.history), ("state", sublayer.state))
        }

    def step(self, x: torch.Tensor, active: torch.Tensor | None = None) -> torch.Tensor:
        active = x.new_ones(len(x), dtype=torch.bool) if active is None else active != 0
        for sublayer in self._sublayers:
            x.copy_(torch.where(active[:, None], x + sublayer(x, active), x))
        return x

    def run(self, xs: torch.Tensor, active: torch.Tensor | None = None) -> torch.Tensor:
        for step, x in enumerate(xs):
            self.step(x, active if active is None or active.dim() == 1 else active[step])
        return xs

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self._memory.items()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self._memory.items():
            tensor.copy_(state[name])

    def reset(self, rows: Any = None) -> None:
        for tensor in self._memory.values():
            tensor[slice(None) if rows is None else rows] = 0


class _Matrix:
    def __init__(self, csr: Sequence[torch.Tensor], device: torch.device | str) -> None:
        row_ptr, self._index, self._weight = (part.to(device) for part in csr)
        self._rows, self._row = len(row_ptr) - 1, torch.repeat_interleave(row_ptr.diff())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        products = x[:, self._index] * self._weight
        return x.new_zeros(len(x), self._rows).index_add_(1, self._row, products)


class _Ffn:
    def __init__(self, fields: Mapping[str, Any], device: torch.device | str) -> None:
        self._a, self._b = (_Matrix(fields[name], device) for name in "ab")
        self._coef, self._out = (fields[name].to(device) for name in ("coef", "out"))

    def __call__(self, x: torch.Tensor, active: torch.Tensor) -> torch.Tensor:
        units = self._coef * self._a(x) * self._b(x).relu()
        return torch.zeros_like(x).index_add_(1, self._out, units)


class _Heads:
    def __init__(
        self,
        parameters: CircuitParameters,
        fields: Mapping[str, Any],
        batch: int,
        device: torch.device | str,
    ) -> None:
        self._size, self._half_decay = parameters.head_dim, parameters.half_decay
        self._q, self._k, self._v, self._z, self._a, self._b = (
            _Matrix(fields[name], device) for name in "qkvzab"
        )
        self._bconst, self._odim, self._ow, self._khead, nrows = (
            fields[name].to(device) for name in ("bconst", "odim", "ow", "khead", "nrows")
        )
        self._qhot = fields["qhot"]
        (self._decaying,) = torch.where(nrows > 0)
        self._decays = torch.arange(self._size, device=device) < nrows[self._decaying, None]
        self.history = torch.zeros(batch, parameters.lags, parameters.hidden_size, device=device)
        self.state = torch.zeros(batch, len(nrows), self._size, self._size, device=device)

    def __call__(self, x: torch.Tensor, active: torch.Tensor) -> torch.Tensor:
        lagged = torch.cat([x[:, None], self.history], dim=1)
        self.history.copy_(torch.where(active[:, None, None], lagged[:, :-1], self.history))
        lagged = lagged.flatten(1)
        q, k, v, z = (
            matrix(lagged).relu().unflatten(1, (-1, self._size))
            for matrix in (self._q, self._k, self._v, self._z)
        )
        self._decay(self._a(lagged).where(active[:, None], 0))
        beta = self._b(lagged) + self._bconst
        self._write(k[:, self._khead], v, active[:, None] & (beta == 1))
        o = self._normalized(self._read(q[:, self._khead]))
        y = ((o * z).flatten(1) * self._ow).where(self._ow != 0, 0)
        return torch.zeros_like(x).index_add_(1, self._odim, y)

    def _decay(self, a: torch.Tensor) -> None:
        factor = torch.where(a == 0, 1.0, torch.where(a == self._half_decay, 0.5, 0.0))
        by_row = factor[:, self._decaying, None].where(self._decays, 1)
        self.state[:, self._decaying] *= by_row[..., None]

    def _write(self, k: torch.Tensor, v: torch.Tensor, enabled: torch.Tensor) -> None:
        is_positive, row = self._largest(k, 1)
        writes = is_positive & enabled[..., None, None]
        self.state.scatter_(2, row, v[:, :, None].where(writes, self.state.gather(2, row)))

    def _read(self, q: torch.Tensor) -> torch.Tensor:
        is_positive, rows = self._largest(q, self._qhot)
        return self.state.gather(2, rows).where(is_positive, 0).sum(2)

    def _largest(self, keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Which of the `count` largest keys are positive, and their rows as an index of S."""
        largest, rows = keys.where(keys > 0, 0).sort(dim=2, descending=True, stable=True)
        return largest[..., :count, None] > 0, rows[..., :count, None].expand(
            -1, -1, -1, self._size
        )

    def _normalized(self, o: torch.Tensor) -> torch.Tensor:
        ballast = o[..., :1] * o[..., :1] + o[..., 1:2] * o[..., 1:2]
        # A root in float64 rounds to the correct float32, which torch's own may miss on a CPU.
        norm = (ballast / self._size).double().sqrt().float()
        return (o / norm).where(ballast != 0, 0)
