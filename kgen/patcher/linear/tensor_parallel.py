"""The products of this GPU's shards of linear layers, and what joins their results."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UnsupportedError
from ..kernels import Entry
from ..parts import Part
from .sharded import DTENSOR, Columns, Rows, Split, mesh_of

Product = Callable[..., torch.Tensor]


class Shards(Part):
    """It stands for weights that several GPUs share."""

    def split(self, split: Split) -> "_Columns | _Rows":
        return _Columns(*split) if isinstance(split, Columns) else _Rows(*split)

    def heads(self, heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
        """Those of one GPU. With more GPUs than key heads, each has a copy of one."""
        if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            counts = f"num_attention_heads = {heads} and num_key_value_heads = {kv_heads}"
            raise UnsupportedError(f"{ranks} GPUs cannot share {counts} evenly")
        return heads // ranks, max(kv_heads // ranks, 1)


class _Columns(Columns):
    def entry(self, whole: Entry, linears: Sequence[Any], ranks: int) -> Entry:
        n = self.n or -(-whole["n"] // ranks)
        if not linears[0].weight.is_meta:  # or else only its kernels are being planned
            _require_style(linears, ranks, "ColwiseParallel", self.gathers)
            n = sum(len(linear.weight._local_tensor) for linear in linears)  # the last has fewer
        if n != (self.n or n):
            raise UnsupportedError("its shards cut across its heads")
        dropped = ("epilogue", "alpha") if self.gathers else ()
        return {k: v for k, v in whole.items() if k not in dropped} | {"n": n}

    def run(self, product: Product, linears: Sequence[Any], x: Any, others: Any, alpha: Any) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        names = ["weight"] if linears[0].bias is None else ["weight", "bias"]
        operands = [[getattr(linear, name)._local_tensor for linear in linears] for name in names]
        y = product(x, *operands, *(others if alpha is None else ()))
        if not self.gathers:
            return y
        wholes = []
        for own, linear in zip(y.split(list(map(len, operands[0])), 1), linears, strict=True):
            mesh, n = linear.weight.device_mesh, len(linear.weight)
            form: Any = {"shape": torch.Size((len(y), n)), "stride": (n, 1)}
            wholes.append(DTensor.from_local(own.contiguous(), mesh, [Shard(1)], **form))
        y = torch.cat([whole.full_tensor() for whole in wholes], dim=1)
        return y if alpha is None else torch.add(others[0], y, alpha=alpha)


class _Rows(Rows):
    def entry(self, whole: Entry, linears: Sequence[Any], ranks: int) -> Entry:
        if whole["k"] % ranks:
            raise UnsupportedError(f"{ranks} GPUs cannot share {whole['k']} columns evenly")
        if not linears[0].weight.is_meta:
            _require_style(linears, ranks, "RowwiseParallel", self.is_gathered)
        kept = {k: v for k, v in whole.items() if k not in ("bias", "epilogue", "alpha")}
        return kept | {"k": whole["k"] // ranks}

    def run(self, product: Product, linears: Sequence[Any], x: Any, others: Any, alpha: Any) -> Any:
        weight, bias, mesh = linears[0].weight, linears[0].bias, linears[0].weight.device_mesh
        x = x.chunk(mesh.size(), 1)[mesh.get_local_rank()] if self.is_gathered else x
        dist.all_reduce(y := product(x, weight._local_tensor), group=mesh.get_group())
        y = y if bias is None else y + getattr(bias, "_local_tensor", bias)
        return torch.add(others[0], y, alpha=alpha) if others else y


def _require_style(linears: Sequence[Any], ranks: int, name: str, is_gathered: bool) -> None:
    """The style is the object whose wrapper transformers has put in the place of the forward."""
    by_rows = name == "RowwiseParallel"
    for linear in linears:
        forward, mesh = vars(linear).get("forward"), mesh_of(linear)
        cells = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
        layout = getattr(cells.get("self"), "input_layouts" if by_rows else "output_layouts", None)
        axes = linear.weight.placements if mesh is not None and mesh.size() == ranks else ()
        found = [axis.dim % 2 if type(axis).__name__ == "Shard" else None for axis in axes]
        is_replicated = type(layout).__name__ == "Replicate"
        if (type(cells.get("self")).__name__, found, is_replicated) != (
            name,
            [by_rows],
            is_gathered,
        ):
            raise UnsupportedError("its weights are not sharded by transformers' own plan")


PARTS = {DTENSOR: Shards()}
