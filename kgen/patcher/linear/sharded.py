"""Whether several GPUs share a linear layer, and how. `tensor_parallel` computes with shards."""

from typing import Any, NamedTuple

from ..errors import UnsupportedError
from ..parts import Binder

DTENSOR = "torch.distributed.tensor.DTensor"  # the class whose part does so


def mesh_of(module: Any) -> Any:
    """Of the GPUs that share its weights, if there are several."""
    meshes = (getattr(weight, "device_mesh", None) for weight in module.parameters())
    return next((mesh for mesh in meshes if mesh is not None and mesh.size() > 1), None)


def ranks(binder: Binder) -> int:
    return binder.ranks or (mesh.size() if (mesh := mesh_of(binder.module)) is not None else 1)


def part_in(binder: Binder) -> Any:
    if DTENSOR not in binder.table:
        raise UnsupportedError("its weights are sharded, which needs a folder from `init --tp`")
    return binder.table[DTENSOR]


class Columns(NamedTuple):
    """Each GPU computes some of the outputs."""

    gathers: bool = False  # and then gets them all
    n: int | None = None  # the number that it must compute


class Rows(NamedTuple):
    """Each GPU takes some of the inputs. The bias and the residual follow the sum over all."""

    is_gathered: bool = False  # each has the whole input


Split = Columns | Rows
