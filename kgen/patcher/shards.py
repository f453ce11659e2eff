"""A linear layer's weights under transformers' tensor parallelism, and what joins its results."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .guard import UnsupportedError

# What transformers puts on a sharded module. The decode step does their work itself.
WRAPPERS = ("tp_forward", "tp_forward_pre_hook")


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor" and type(tensor).__module__.startswith("torch.")


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def ranks(linear: Any) -> int:
    weight = getattr(linear, "weight", None)  # a packed one has none, and is never sharded
    return int(linear.weight.device_mesh.size()) if is_sharded(weight) else 1


def require_style(linear: Any, count: int, by_columns: bool, is_whole: bool) -> None:
    """`is_whole` says that every GPU has all of a column split's output, or a row split's input."""
    from torch.distributed.tensor import Replicate, Shard

    forward = vars(linear).get("forward")
    style = (
        inspect.getclosurevars(forward).nonlocals.get("self")
        if inspect.isfunction(forward)
        else None
    )
    if by_columns:
        wanted = ("ColwiseParallel", (Shard(0),), is_whole)
        layout = getattr(style, "output_layouts", None)
    else:
        wanted = ("RowwiseParallel", (Shard(1),), is_whole)
        layout = getattr(style, "input_layouts", None)
    axes = linear.weight.placements if ranks(linear) == count else ()
    placements = tuple(Shard(p.dim % 2) if type(p) is Shard else p for p in axes)
    if (type(style).__name__, placements, layout == Replicate()) != wanted:
        raise UnsupportedError("its weights are not sharded by transformers' own plan")


def gathered(outputs: torch.Tensor, linears: list[Any]) -> torch.Tensor:
    """The whole outputs of column splits, from this GPU's shares of them side by side."""
    from torch.distributed.tensor import DTensor, Shard

    shares = outputs.split([len(local(linear.weight)) for linear in linears], dim=1)
    wholes = []
    for share, linear in zip(shares, linears, strict=True):
        mesh, width = linear.weight.device_mesh, linear.weight.shape[0]
        shape = torch.Size((len(share), width))
        whole = DTensor.from_local(
            share.contiguous(), mesh, [Shard(1)], shape=shape, stride=(width, 1)
        )
        wholes.append(whole.full_tensor())
    return torch.cat(wholes, dim=1)


def own_columns(x: torch.Tensor, linear: Any) -> torch.Tensor:
    """The part of a row split's input that this GPU has the weights for."""
    width = local(linear.weight).shape[1]
    start = 0 if x.shape[1] == width else linear.weight.device_mesh.get_local_rank() * width
    return x[:, start : start + width]


def summed(partial: torch.Tensor, linear: Any) -> torch.Tensor:
    dist.all_reduce(partial, group=linear.weight.device_mesh.get_group())
    return partial if linear.bias is None else partial + local(linear.bias)


def group(linear: Any) -> dist.ProcessGroup | None:
    """Of the processes that share its weight, if there are several."""
    return linear.weight.device_mesh.get_group() if ranks(linear) > 1 else None


def can_be_captured(processes: dist.ProcessGroup | None) -> bool:
    """Of the back ends, only NCCL runs within a CUDA graph."""
    return processes is None or "nccl" in dist.get_backend(processes)


def largest(
    values: Sequence[int], processes: dist.ProcessGroup | None, like: torch.Tensor
) -> Sequence[int]:
    """Each value's maximum over the ranks, so that all of them decide alike."""
    if processes is None:
        return values
    found = like.new_tensor(values, dtype=torch.int64)
    dist.all_reduce(found, dist.ReduceOp.MAX, processes)
    return found.tolist()
