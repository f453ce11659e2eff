"""What connects a backward pass to torch's autograd, and the sums that it leaves to torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .dispatch import _PLAIN_OR_ABSENT, _is_untraced
from .launch import _empty

_PLAIN_VALUES = _PLAIN_OR_ABSENT | {bool, int, float}


def _tensors_in(values: Sequence[Any]) -> list[Any]:
    """With each list spread out."""
    flat = []
    for value in values:
        if isinstance(value, list):
            flat += value
        else:
            flat.append(value)
    return flat


def _nested_like(values: Sequence[Any], flat: Sequence[Any]) -> list[Any]:
    rest = iter(flat)
    return [[next(rest) for _ in v] if isinstance(v, list) else next(rest) for v in values]


def _needs_gradients(*arguments: Any) -> bool:
    tensors = _tensors_in([[*a.values()] if isinstance(a, dict) else a for a in arguments])
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def _autocast(value: Any, dtype: torch.dtype) -> Any:
    """Under autocast to this dtype, float32 is cast down, and gets a float32 gradient."""
    if isinstance(value, list | tuple):
        return [_autocast(part, dtype) for part in value]
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    kind = "cuda" if value.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == dtype
    return value.to(dtype) if is_cast else value


def _check_unprepared(name: str, group: Any) -> None:
    if isinstance(group, tuple):
        raise TypeError(f"{name} was converted already, but for gradients it needs to be a dict")


def _check_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("this kernel has no second derivative; do not use create_graph=True")


def _unless_eager(function: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
    """An operator costs the host more than all the rest of a call, so only tracing takes it."""

    def call(*arguments: Any) -> Any:
        is_eager = _is_untraced() and _PLAIN_VALUES.issuperset(map(type, _tensors_in(arguments)))
        return (function if is_eager else step)(*arguments)

    return call


def _recorded(
    forward: Callable[..., Any], save: Callable[..., Any], gradients: Callable[..., Any]
) -> Callable[..., Any]:
    """`forward` as a step of autograd, with an operator's hooks. Autograd sees into no list."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, arguments: tuple[Any, ...], *_: Any) -> Any:
            output = forward(*arguments)
            ctx.inputs = _nesting(arguments)
            save(ctx, arguments, output)
            return output

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
            needs = _nested_like(ctx.inputs, ctx.needs_input_grad[1:])
            return None, *_tensors_in(gradients(ctx, *incoming, needs=needs))

    return lambda *arguments: Kernel.apply(arguments, *_tensors_in(arguments))


def _nesting(values: Sequence[Any]) -> list[Any]:
    """Their lists' lengths, without holding a tensor."""
    return [[None] * len(value) if isinstance(value, list) else None for value in values]


def _save(ctx: Any, *values: Any) -> None:
    ctx.save_for_backward(*_tensors_in(values))
    ctx.nesting = _nesting(values)


def _saved(ctx: Any) -> list[Any]:
    return _nested_like(ctx.nesting, ctx.saved_tensors)


def _wanted_gradients(step: Callable[..., Any], needs: list[Any], *arguments: Any) -> list[Any]:
    """An operator cannot return None, so it returns only the gradients that are wanted."""
    wanted = _tensors_in(needs)
    found = iter(_for_each_of_a_batch(step, arguments, wanted) if any(wanted) else ())
    return _nested_like(needs, [next(found) if want else None for want in wanted])


def _for_each_of_a_batch(step: Callable[..., Any], arguments: Any, wanted: list[bool]) -> Any:
    """Under `is_grads_batched` or vmap, an incoming gradient stands for many, and has no memory."""
    levels = [_batch_level(argument) for argument in arguments]
    if not (level := max(levels)):
        return step(*arguments, wanted)
    is_vmap = any(map(torch._C._functorch.is_batchedtensor, filter(torch.is_tensor, arguments)))
    transform: Any = torch._C._functorch if is_vmap else torch
    batches = {
        index: transform._remove_batch_dim(arguments[index], level, 1, 0).unbind()
        for index in range(len(arguments))
        if levels[index] == level
    }
    results = []
    for members in zip(*batches.values(), strict=True):
        one = dict(enumerate(arguments)) | dict(zip(batches, members, strict=True))
        if is_vmap:  # another may lie around it
            results.append(_for_each_of_a_batch(step, [*one.values()], wanted))
        else:
            results.append(step(*one.values(), wanted))
    stacks = map(torch.stack, zip(*results, strict=True))
    return [transform._add_batch_dim(stack, 0, level) for stack in stacks]


def _batch_level(value: Any) -> int:
    """How deep in vmaps it was batched, or else 0. `is_grads_batched` has an older vmap."""
    if not isinstance(value, torch.Tensor):
        return 0
    if torch._C._functorch.is_batchedtensor(value):
        return torch._C._functorch.maybe_get_level(value)
    return int(torch._C._functorch.is_legacy_batchedtensor(value))


def _new_gradients(forms: list[Any], wanted: list[bool]) -> list[Any]:
    pairs = zip(_tensors_in(forms), wanted, strict=True)
    return _nested_like(forms, [_empty(t, t.shape, t.dtype) if want else None for t, want in pairs])


def _fake_gradients(forms: list[Any], wanted: list[bool]) -> list[torch.Tensor]:
    pairs = zip(_tensors_in(forms), wanted, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, want in pairs if want]


def _present(*gradients: Any) -> list[torch.Tensor]:
    return [gradient for gradient in _tensors_in(gradients) if gradient is not None]


def _product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, alpha: float = 1) -> None:
    """out = alpha * a @ b, rounded once. Autocast leaves a call with `out` alone."""
    torch.addmm(out, a, b, beta=0, alpha=alpha, out=out)


def _add_product(
    a: torch.Tensor, b: torch.Tensor, total: torch.Tensor, afresh: bool = False
) -> None:
    """Add a @ b to `total`, or start it afresh. Only cuBLAS sums 16-bit operands into float32."""
    beta = 0 if afresh else 1
    if a.dtype != total.dtype and a.is_cuda and torch.version.cuda:
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=beta, out=total)


def _sum_rows(rows: torch.Tensor, out: torch.Tensor, alpha: float = 1) -> None:
    """In float32 and in a fixed order, which atomic adds would not keep."""
    total = rows.sum(0, dtype=torch.float32)
    out.copy_(total if alpha == 1 else total * alpha)


def _partial_sums(gradient: torch.Tensor | None, programs: int) -> torch.Tensor | None:
    """A row for each program's share of a vector's gradient, if that is wanted."""
    if gradient is None:
        return None
    return _empty(gradient, (programs, len(gradient)), torch.float32)


def _absences(outputs: Sequence[torch.Tensor | None]) -> tuple[bool, ...]:
    """A launch's variant: a kernel is compiled without the work for an output that is None."""
    return tuple(output is None for output in outputs)
