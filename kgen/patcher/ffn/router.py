"""A router with a kernel of its own, which also does the work of the norm before it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..norm import RMSNorm
from ..parts import Binder, tensor
from .experts import Router

_SETTINGS = ("top_k", "num_group", "topk_group", "norm_topk_prob", "routed_scaling_factor")


@dataclass
class TopKRouter(Router):
    """The defaults describe DeepSeek-V3. Its groups and its scale are read from the module."""

    scoring: Literal["softmax", "sigmoid"] = "sigmoid"
    # By its path from the module that has the router. It may be absent.
    choice_bias: str = "gate.e_score_correction_bias"
    round_logits: bool = False  # they are not computed in float32
    floor: float = 1e-20  # that is added to the chosen scores' sum

    def bind(self, binder: Binder) -> None:
        module = binder.module
        binder.claim(*_SETTINGS, "use_expert_bias", weights=["bias"], others=["weight"])
        self.top_k, (self.n, self.k) = module.top_k, module.weight.shape
        self.parameters: Entry = {"scoring": self.scoring, "round_logits": self.round_logits}
        self.parameters["bias"] = tensor(module, "bias") is not None
        self.parameters["renormalize"] = bool(getattr(module, "norm_topk_prob", True))
        self.parameters["scale"] = float(getattr(module, "routed_scaling_factor", 1))
        if (groups := getattr(module, "num_group", 1)) > getattr(module, "topk_group", 1):
            self.parameters |= {"groups": groups, "top_groups": module.topk_group}

    def bind_kernel(self, parent: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        """`alpha` scales the experts' sum."""
        if norm is None or norm.weight_offset:
            raise UnsupportedError("no kernel has the norm before its router")
        entry = {"hidden_size": self.k, "experts": self.n, "top_k": self.top_k, "eps": norm.eps}
        entry |= {"rounding": "float32" if norm.rounds_last else "llama", **self.parameters}
        entry["scale"] *= 1 if alpha is None else alpha
        entry["choice_bias"] = bool(self.bias_of(parent.module))
        self._kernel = parent.kernel("router", "the router", **entry)

    def claim_bias(self, parent: Binder, *settings: str) -> None:
        """It ends the claims on the module that has the router."""
        owner, _, name = self.choice_bias.rpartition(".")
        claims = parent.binding.claims[parent[owner].path].settings if owner else settings
        parent.claim(*settings)
        parent[owner].claim(*claims, others=[name] * bool(name))

    def bias_of(self, parent: Any) -> list[torch.Tensor]:
        owner, _, name = self.choice_bias.rpartition(".")
        found = tensor(parent._modules[owner] if owner else parent, name)
        return [] if found is None else [found]

    def route(self, launch: Launch, parent: Any, module: Any, x: Any, norm: Any) -> Any:
        """The normalized tokens, and each one's experts and scores."""
        weights = (tensor(module, name) for name in ("weight", "bias"))
        x, logits = launch(self._kernel, x, norm, *(each for each in weights if each is not None))
        return x, *launch(self._kernel, logits, *self.bias_of(parent), entry_point="choose")

    def formula(self, logits: torch.Tensor, *bias: torch.Tensor) -> tuple[Any, Any]:
        """What the kernel chooses, and their scores."""
        found = self.parameters
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        keys = sum(bias, scores)
        if "groups" in found:
            keys = keys.unflatten(1, (found["groups"], -1))
            worst = keys.topk(2).values.sum(2).argsort(1)[:, : -found["top_groups"], None]
            keys = keys.scatter(1, worst.expand(-1, -1, keys.shape[2]), -math.inf).flatten(1)
        scores = scores.gather(1, chosen := keys.topk(self.top_k).indices)
        scores = scores / (scores.sum(1, True) + self.floor) if found["renormalize"] else scores
        return chosen, scores * found["scale"]
