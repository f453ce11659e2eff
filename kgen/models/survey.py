"""The norms and linear layers of a model that has no description, found by building it."""

from collections import Counter
from typing import Any

from kgen.kit.errors import KgenError
from kgen.models import building
from kgen.models.config import Document
from kgen.patcher.quantized import stacking
from kgen.specs import spec
from kgen.workspace.starter import Entry


def entries(document: Document) -> tuple[list[Entry], list[str]]:
    """Its manifest entries, and a line for each kind of module that gets none."""
    uses: dict[str, tuple[list[str], dict[str, Any]]] = {}
    left = Counter[str]()
    for path, module in building.build(document, "meta").named_modules():
        keys, remark = _keys(module)
        if keys and keys["family"] == "gemm" and document.scheme:
            packing = document.scheme.packing_of(path)
            if packing and remark:
                raise KgenError(f"{document.source}: {path} is a quantized Conv1D, not a Linear")
            keys = stacking.packed(keys, packing)
        try:
            name = keys and spec.parse({**keys, "dtype": document.dtype}).name
        except KgenError:  # no kernel is that large
            name = None
        if name and keys:
            use = ".".join("*" if step.isdecimal() else step for step in path.split(".")) + remark
            uses.setdefault(name, ([], {**keys, "dtype": document.dtype}))[0].append(use)
        elif next(module.parameters(recurse=False), None) is not None:
            left[type(module).__name__] += 1
    found = [Entry(", ".join(dict.fromkeys(paths)), keys) for paths, keys in uses.values()]
    if not found:
        raise KgenError(f"{document.source}: has no norm or linear layer that a kernel serves")
    return found, [f"{count} {kind}" for kind, count in left.most_common()]


def projections(document: Document, planned: list[Entry]) -> list[Entry]:
    """Under an adapter, each takes a launch of its own. These are not planned yet."""
    names = {spec.parse(entry.keys).name for entry in planned}
    gemms = ("gemm", "quantized_gemm")
    return [
        Entry(f"Under an adapter: {entry.comment}", entry.keys)
        for entry in entries(document)[0]
        if entry.keys["family"] in gemms and spec.parse(entry.keys).name not in names
    ]


def _keys(module: Any) -> tuple[dict[str, Any] | None, str]:
    """Those that `patch` asks for, and a remark if it does not."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from kgen.patcher import other_norms

    if type(module) in (nn.Linear, Conv1D):
        is_transposed = type(module) is Conv1D
        n, k = module.weight.shape[::-1] if is_transposed else module.weight.shape
        bias = {} if module.bias is None else {"bias": True}
        remark = " (patch leaves it: pass weight.T.contiguous())" * is_transposed
        return {"family": "gemm", "n": n, "k": k, **bias}, remark
    if type(module) is nn.LayerNorm and module.weight is not None and module.weight.ndim == 1:
        bias = {"bias": False} if module.bias is None else {}
        width = len(module.weight)
        return {"family": "layernorm", "hidden_size": width, "eps": module.eps, **bias}, ""
    form = other_norms.form_of(module)
    return form and {"family": "rmsnorm", **form}, ""
