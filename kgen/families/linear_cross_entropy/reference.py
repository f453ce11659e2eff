"""A head and its loss in torch."""

import torch
import torch.nn.functional as F

from kgen.families.linear_cross_entropy.parameters import LossParameters
from kgen.kit.tensors import rounded, widen


class Builtin:
    """As transformers computes it: all the logits, and then a float32 copy of them."""

    def __init__(self, parameters: LossParameters) -> None:
        self.parameters = parameters

    def run(self, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        p = self.parameters
        head, (labels, *counts) = others[: 1 + p.bias], others[1 + p.bias :]
        logits, count = self.logits(x, *head), next(iter(counts), None)
        if p.logit_scale != 1:
            logits = logits * p.logit_scale
        if p.softcap:
            logits = p.softcap * torch.tanh(logits / p.softcap)
        loss = F.cross_entropy(
            logits.reshape(-1, logits.shape[-1]),
            labels.reshape(-1),
            ignore_index=p.ignore_index,
            reduction=p.reduction if count is None else "sum",
            label_smoothing=p.label_smoothing,
        )
        if p.reduction == "none":
            return loss.view(labels.shape)
        return loss if count is None else loss / count

    def logits(self, x: torch.Tensor, *head: torch.Tensor) -> torch.Tensor:
        return widen(F.linear(x, *head))


class Reference(Builtin):
    """The definition. Products sum in float32, and the logits and their gradient are rounded."""

    def __init__(self, parameters: LossParameters, grid: float = 1.0) -> None:
        super().__init__(parameters)
        self._grid = grid

    def rounded_otherwise(self) -> list["Reference"]:
        """A loss is one number, whose error may by chance be far below the usual one."""
        return [Reference(self.parameters, 1 - step / 17) for step in range(1, 9)]

    def logits(self, x: torch.Tensor, *head: torch.Tensor) -> torch.Tensor:
        product = F.linear(widen(x), *map(widen, head))
        return rounded(product * self._grid, x.dtype, gradient_to=x.dtype) / self._grid
