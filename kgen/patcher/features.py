"""The patcher's optional modules, and which of them a vendored folder needs. It needs no torch.

Each one has parts for the table, or a `swap_all` for the walk. They run in this order.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

_PAIR_FAMILIES = ("trimul", "triangle_attention", "transition")
_STEP_FAMILIES = ("decode_attention", "latent_attention")


class Folder(NamedTuple):
    entries: Sequence[Mapping[str, Any]]  # of its kernels, without their defaults
    modules: Collection[str]  # of the patcher, which its architectures import

    def has(self, *families: str, without: Sequence[str] = ()) -> bool:
        entries = (each for each in self.entries if each.keys().isdisjoint(without))
        return any(each["family"] in families for each in entries)

    def has_any(self, parameter: str) -> bool:
        return any(parameter in each for each in self.entries)

    @property
    def has_single_gemms(self) -> bool:
        fused = ("early_loads", "backward", "fp8_input", "fp8_output")
        return self.has("gemm", "quantized_gemm", without=fused)


def _adapts(folder: Folder) -> bool:
    expects_one = folder.has("lora") or folder.has_any("backward") or folder.has_single_gemms
    return "decoder" in folder.modules and expects_one


def _may_be_sharded(folder: Folder) -> bool:
    """A GPU's share of a layer's last projection is a bare product."""
    return "decoder" in folder.modules and folder.has("gemm", without=("prologue", "epilogue"))


def _pages(folder: Folder) -> bool:
    steps = (each for each in folder.entries if each["family"] in _STEP_FAMILIES)
    return "decoder" in folder.modules and any("page_size" in each for each in steps)


def _pages_for(kind: str) -> Callable[[Folder], bool]:
    return lambda folder: _pages(folder) and f"mixers.{kind}" in folder.modules


FEATURES: dict[str, Callable[[Folder], bool]] = {
    "architectures.common": lambda f: "layer" in f.modules or f.has_single_gemms,
    "linear.tensor_parallel": _may_be_sharded,
    "linear.packed": lambda f: f.has("quantized_gemm"),
    "ffn.packed_experts": lambda f: f.has("moe") and is_quantized(f),
    "hf.guard.experts": lambda f: "ffn.experts" in f.modules,
    "hf.modules.own": lambda f: "hf.modules.own" in f.modules,
    "linear.lora": _adapts,
    "hf.generation.adapters": _adapts,
    **{
        f"mixers.paged_{kind}": _pages_for(kind)
        for kind in ("attention", "latent_attention", "recurrent", "none")
    },
    "hf.paged": _pages,
    "hf.speculation": lambda f: _pages(f) and f.has_any("drafts"),
    "hf.generation.generate": lambda f: "decoder" in f.modules,
    "hf.layers": lambda f: "layer" in f.modules,
    "hf.recurrent.layers": lambda f: "hybrid" in f.modules,
    "hf.training.swaps": lambda f: "layer" in f.modules and f.has_any("backward"),
    "proteins": lambda f: f.has(*_PAIR_FAMILIES),
    "hf.modules.residual": lambda f: "layer" in f.modules and f.has("fused_add_rmsnorm"),
    "hf.modules.experts": lambda f: "ffn.experts" in f.modules and f.has("moe"),
    "hf.modules.routed": lambda f: "ffn.routed" in f.modules and f.has("moe"),
    "hf.modules.projections": lambda f: "layer" in f.modules and f.has_single_gemms,
    "hf.modules.norms": lambda f: f.has("rmsnorm", "layernorm", without=("backward", "epilogue")),
    "hf.modules.linears": lambda f: f.has_single_gemms,
    "hf.missing": lambda f: "decoder" not in f.modules and f.has_single_gemms,
    "hf.fitting": lambda f: False,  # a folder has no other architectures to try
}


def is_quantized(folder: Folder) -> bool:
    return folder.has("quantized_gemm") or folder.has_any("weights")
