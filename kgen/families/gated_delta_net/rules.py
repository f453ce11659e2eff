"""The gated delta rule in torch: token by token, and in chunks.

Each takes a state of [..., key_dim, value_dim] and gives the outputs and the new state.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

_HEADROOM = 2.0**14  # float16 would lose the small entries of a chunk's matrices


class Tokens(NamedTuple):
    """Each is [..., tokens, its size]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    beta: torch.Tensor
    log_decay: torch.Tensor

    def cut(self, length: int) -> "zip[tuple[torch.Tensor, ...]]":
        return zip(*(each.split(length, -2) for each in self), strict=True)


def recurrent(state: torch.Tensor, tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
    outs = []
    for q, k, v, beta, log_decay in tokens.cut(1):
        state = state * log_decay.exp()
        state = state + k.mT * (beta * (v - k @ state))
        outs.append(q @ state)
    return torch.cat(outs, -2), state


def chunked(
    state: torch.Tensor,
    tokens: Tokens,
    length: int,
    rounded: Callable[[torch.Tensor], torch.Tensor] = lambda same: same,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands of its products pass through `rounded`."""
    outs = []
    for *vectors, beta, log_decay in tokens.cut(length):
        (q, k, v), total = map(rounded, vectors), log_decay.double().cumsum(-2)
        decays, between = total.exp().to(q.dtype), (total - total.mT).tril().exp().to(q.dtype)
        inverse = torch.linalg.solve_triangular(
            beta * (k @ k.mT), beta[..., 0].diag_embed(), upper=False, unitriangular=True
        )
        updates = rounded(inverse * between[..., -1:, :] * _HEADROOM) / _HEADROOM
        outputs = rounded((q @ k.mT).tril() @ inverse * between * _HEADROOM) / _HEADROOM
        before = rounded(state)
        errors = rounded(v - decays * (k @ before))
        outs.append(rounded(decays * (q @ before) + outputs @ errors))
        state = decays[..., -1:, :] * state + k.mT @ rounded(updates @ errors)
    return torch.cat(outs, -2), state
