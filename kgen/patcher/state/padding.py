"""Padding anywhere in a batch's rows, for an attention kernel that can skip only a row's start.

Each key has its position in it already, so their order in the KV cache does not matter. A row's
padding moves to its front, and goes back when transformers gets the cache again.
"""

from collections.abc import Hashable

import torch


class Padding:
    def __init__(self, mask: torch.Tensor) -> None:
        """`mask` is transformers' attention mask, over the tokens in the cache."""
        self._is_padding, self.length = mask == 0, mask.shape[1]
        self.is_left = not (self._is_padding[:, 1:] & ~self._is_padding[:, :-1]).any()
        self._orders: dict[int, torch.Tensor] = {}
        # For each moved tensor: the new place of each token, and a copy of padding at risk.
        self._moved: dict[Hashable, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def starts(self, length: int, window: int) -> torch.Tensor:
        """The first token that each row sees once it has `length`. A window counts padding too."""
        first = max(length - window, 0) if window else 0
        return self._is_padding[:, first:].sum(1) + first

    def moves_start(self, length: int, window: int) -> bool:
        """Whether `starts` at this length differs from what the kernel makes of the last ones."""
        return not self.is_left and window > 0 and 0 < length - window <= self.length

    def to_front(self, name: Hashable, tensor: torch.Tensor, wraps: bool) -> torch.Tensor:
        """`tensor` has a layer's last tokens. If its buffer `wraps`, the front is overwritten."""
        if self.is_left:
            return tensor
        held = tensor.shape[2]
        is_padding = self._is_padding[:, self.length - held :]
        if held not in self._orders:
            self._orders[held] = is_padding.byte().argsort(dim=1, descending=True, stable=True)
        moved = _select(tensor, self._orders[held])
        front = moved[:, :, : int(is_padding.sum(1).max())].clone() if wraps else None
        self._moved[name] = self._orders[held], front
        return moved

    def put_back(self, name: Hashable, tensor: torch.Tensor, length: int) -> None:
        """Undo `to_front` in `tensor`, which has the last tokens of `length`, on any device."""
        if name not in self._moved or (count := tensor.shape[2] - (length - self.length)) <= 0:
            return
        order, front = self._moved[name]
        places = order.to(tensor.device).argsort(dim=1)[:, -count:]
        dropped = order.shape[1] - count
        restored = _select(tensor, (places - dropped).clamp(min=0))
        if front is not None and front.shape[2]:
            saved = _select(front.to(tensor.device), places.clamp(max=front.shape[2] - 1))
            restored = torch.where((places < dropped)[:, None, :, None], saved, restored)
        tensor[:, :, :count] = restored


def _select(tensor: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Each row's own tokens, from `[batch, heads, tokens, head_dim]`."""
    _, heads, _, width = tensor.shape
    return tensor.gather(2, tokens[:, None, :, None].expand(-1, heads, -1, width))
