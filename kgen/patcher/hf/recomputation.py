"""Activation checkpointing runs a forward pass again, and needs it to save the same tensors.

A kernel saves others than torch does. So each call takes the path that it took the first time, even
if a hook or a mode has come or gone since.
"""

import inspect
import weakref
from collections import Counter, defaultdict
from typing import Any

import torch

from .swap import Swap

# By the checkpoint and then the swap: the fallback reason of each of its calls.
_reasons: weakref.WeakKeyDictionary[Any, defaultdict[Any, list[str | None]]]
_reasons = weakref.WeakKeyDictionary()
# By the recomputation: how many of each swap's calls it has repeated.
_repeated: weakref.WeakKeyDictionary[Any, Counter[Any]] = weakref.WeakKeyDictionary()


class Recomputed(Swap):
    """A swap whose kernels may have a backward pass."""

    def reason_for_call(self, module: Any) -> str | None:
        return _as_in_forward(self, module)


def _as_in_forward(swap: Swap, module: Any) -> str | None:
    """The swap's fallback reason, or in a recomputation the one that the call had at first."""
    reason = swap.fallback_reason(module)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return reason
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return reason
    pack = inspect.unwrap(hooks[0])
    state = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in state:
        _reasons.setdefault(state["frame"].cell_contents, defaultdict(list))[swap].append(reason)
    elif "target_frame_ref" in state:
        first = _reasons.get(state["target_frame_ref"].cell_contents(), defaultdict(list))[swap]
        counts = _repeated.setdefault(pack, Counter())
        index, counts[swap] = counts[swap], counts[swap] + 1
        return first[index] if index < len(first) else "its checkpoint was made without the kernel"
    return reason
