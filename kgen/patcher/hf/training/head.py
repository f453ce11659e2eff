"""A language model's head and its loss as one call, within the model's own forward."""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...decoder import Decoder
from ...errors import UnsupportedError
from ...kernels import request
from ...report import Patch
from .. import fsdp
from ..context import Context
from ..guard import Functions, forward_slot, require_stock
from ..guard.backward import backward_hooks
from ..guard.functions import undecorated
from ..swap import Declined, Forward
from . import listing, outputs
from .probe import IGNORED, probe
from .swap import TrainingSwap, computing_dtype, name_of


class _Scope(threading.local):
    """Within a model's forward: its head, what that is to compute, and then the outcome."""

    def __init__(self) -> None:
        self.head: Any = None
        self.score: Any = None
        self.loss: Any = None


_scope = _Scope()


class HeadAndLoss(TrainingSwap):
    """The head is still called, since FSDP2 gathers its weight in a hook."""

    parts = ("lm_head",)

    def __init__(self, model: Any, context: Context) -> None:
        head, binder = fsdp.unwrapped(model.lm_head), context.binder(model)
        if hasattr(model, "router_aux_loss_coef"):
            raise UnsupportedError("its loss has a term for its routers")
        is_plain = type(head) is nn.Linear and hasattr(head, "weight")
        if not is_plain or head.bias is not None:
            raise UnsupportedError("its head is not a plain linear layer")
        require_stock(head)
        self._decoder = binder.part(Decoder)
        self.watch_over(model, context, binder.binding, still_called=True)
        self._shape, self._scaling = tuple(head.weight.shape), self._decoder.scaling(model)
        self._names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        entry = {"hidden_size": self._shape[1], "vocab_size": self._shape[0], "chunks": "tokens"}
        entry |= {} if self._scaling.divisor == 1 else {"logit_scale": 1 / self._scaling.divisor}
        entry |= {"softcap": self._scaling.cap} if self._scaling.cap else {}
        self._kernels, self._request = context.kernels, request("linear_cross_entropy", **entry)
        losses = sys.modules["transformers.loss.loss_utils"]
        self._stock_loss, self._stock_head = losses.ForCausalLMLoss, nn.Linear.forward
        loss = inspect.unwrap(undecorated(self._stock_loss))
        if getattr(loss, "__globals__", None) is not vars(losses):
            raise UnsupportedError("ForCausalLMLoss was replaced")
        self._functions = Functions()
        self._functions.add(losses, "ForCausalLMLoss")
        self._functions.add_calls_of_module(nn.Linear)
        context.probe(model, self._decoder, partial(probe, self._scaling, self._stock_loss))
        self._outputs = outputs.without_logits(model)
        self.kernel_name = name_of(self._kernels, self._request, head.weight.dtype)

    def install(self, patch: Patch, module: Any) -> None:
        super().install(patch, module)
        Forward(patch, module.lm_head, _head_forward).install()
        if forward_slot(module.model) not in vars(module.model):
            Forward(patch, module.model, self._backbone_forward).install()

    def _backbone_forward(
        self, patch: Patch, backbone: Any, /, *given: Any, **keywords: Any
    ) -> Any:
        """A trainer like TRL's calls this itself, and never the model's forward with labels."""
        if backbone.training and _scope.head is None:
            listing.as_left(patch, self.name, "its caller computes the loss outside its forward")
        return type(backbone).forward(backbone, *given, **keywords)

    def serve(self, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Whoever evaluates, or passes no labels, wants the logits."""
        given = dict(zip(self._names, arguments, strict=False))
        has_labels = keywords.get("labels", given.get("labels")) is not None
        is_sound = len(given) == len(arguments) and not any(name in keywords for name in given)
        if model.training and has_labels and is_sound:
            return super().serve(patch, model, **given, **keywords)
        return self.fall_back(patch, model, *arguments, **keywords)

    def fallback_reason(self, model: Any) -> str | None:
        head = model.lm_head
        if type(fsdp.unwrapped(head)) is not nn.Linear or not isinstance(head.forward, Forward):
            return "its head was replaced or wrapped"
        if nn.Linear.forward is not self._stock_head:
            return "Linear.forward was replaced"
        hooks = (*head._forward_hooks.values(), *head._forward_pre_hooks.values())
        if not all(map(fsdp.is_of_fsdp, hooks)):
            return "a hook is on a module that is fused away"
        if model.loss_function is not self._stock_loss:
            return "it has a loss function of its own"
        if self._decoder.scaling(model) != self._scaling:
            return "the scale or the cap of its logits was changed"
        return super().fallback_reason(model) or self._functions.change() or backward_hooks(head)

    def attempt(self, patch: Patch, model: Any, /, labels: Any, **keywords: Any) -> Any:
        as_dict = keywords.get("return_dict")
        if not (model.config.return_dict if as_dict is None else as_dict):
            return Declined("a tuple has no place for missing logits")
        if keywords.get("ignore_index", IGNORED) != IGNORED:
            return Declined("it was given another ignore_index")
        targets, count = keywords.get("shift_labels"), keywords.get("num_items_in_batch")
        if targets is None:
            targets = F.pad(labels, (0, 1), value=IGNORED)[..., 1:]

        _scope.head, _scope.score = model.lm_head, partial(self._score, patch, targets, count)
        try:
            output = type(model).forward(model, **keywords)
            loss = _scope.loss
        finally:
            _scope.head, _scope.score, _scope.loss = None, None, None
        rest = {name: value for name, value in output.items() if name != "logits"}
        if not isinstance(loss, Declined):
            shape = getattr(count, "shape", ())  # as dividing by it would leave it
            return self._outputs[type(output)](loss=loss.reshape(shape), **rest)
        self.count_fallback(patch, model, loss.reason)
        loss = self._stock_loss(output.logits, labels, model.config.vocab_size, **keywords)
        return type(output)(loss=loss, logits=output.logits, **rest)

    def _score(self, patch: Patch, targets: Any, count: Any, head: Any, x: Any) -> Any:
        dtype = computing_dtype(x, [head.weight])
        if isinstance(dtype, str):
            return Declined(dtype)
        if head.weight.shape != self._shape or head.bias is not None:
            return Declined("its head was resized")
        if type(targets) is not torch.Tensor and not torch.compiler.is_compiling():
            return Declined("its labels are no plain tensor")
        if targets.dtype != torch.int64 or targets.numel() != x.shape[:-1].numel():
            return Declined("its labels do not fit its tokens")
        if count is not None:
            count = torch.as_tensor(count, device=x.device)
            if count.numel() != 1 or count.requires_grad:
                return Declined("num_items_in_batch is not one number")
            count = count.reshape(())
        arguments = (x, head.weight, targets.to(x.device).reshape(x.shape[:-1]), count)
        return self.launch(patch, self._kernels.get(self._request, dtype=dtype), "", *arguments)


def _head_forward(patch: Patch, head: Any, /, input: Any) -> Any:
    """The loss goes out in place of the logits, so that hooks find it on the way back."""
    score: Callable[..., Any] | None = _scope.score if head is _scope.head else None
    if score is not None:
        _scope.loss = score(head, input)
        if not isinstance(_scope.loss, Declined):
            return _scope.loss
    return type(head).forward(head, input)
