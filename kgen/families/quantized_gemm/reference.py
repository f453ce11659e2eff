"""The quantized product in torch: the dense one, on the dequantized weights."""

from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kgen.families.gemm.reference import Builtin, Reference
from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.kit.tensors import torch_dtype, widen
from kgen.patcher.quantized import layout
from kgen.patcher.quantized.scheme import FP8_STEP

_WEIGHT_TENSORS = {"B", "scales", "zeros", "order", "row_scales"}


def to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With each group's scale: the least power of two that keeps it within e4m3's 448."""
    groups = x.double().unflatten(-1, (-1, FP8_STEP))
    largest = groups.abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)
    scales = (largest / 448).log2().ceil().clamp_min(-126).exp2()
    return (groups / scales).float().to(torch.float8_e4m3fn).flatten(-2), scales[..., 0].float()


def from_fp8(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.to(dtype) * scales.to(dtype).repeat_interleave(FP8_STEP, -1)


def rounded_to_fp8(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isinf(), x, from_fp8(*to_fp8(x), x.dtype))


class Dequantized:
    """The definition. Its weights are exact in float64, and else rounded to the file's dtype."""

    def __init__(self, parameters: QuantizedParameters, rounds_inputs: bool = False) -> None:
        self.parameters, self._rounds_inputs = parameters, rounds_inputs

    def run(self, *arguments: torch.Tensor, out: torch.Tensor | None = None) -> Any:
        p, given = self.parameters, self._by_name(arguments)
        weight = self.weight(given, (A := self.rows(given)).dtype)
        if self._rounds_inputs:
            result = self._with_fp8_inputs(widen(A), weight, given).to(A.dtype)
        else:
            result = Reference(p).run(A, weight, *given.values())
        if p.fp8_output and result.dtype != torch.float64:  # the truth stays unrounded
            return to_fp8(result)
        return result if out is None else out.copy_(result)

    def at_ties(self) -> list["Dequantized"]:
        """Where a file may round its inputs, that result is right too."""
        p = self.parameters
        return [Dequantized(p, True)] * (p.suits_fp8_cores and not p.fp8_input)

    def rows(self, given: dict[str, torch.Tensor]) -> torch.Tensor:
        """It takes the tensors that make them out of `given`."""
        A, scales = given.pop("A"), given.pop("a_scales", None)
        if scales is None:
            return A
        rows = from_fp8(A, scales, scales.dtype)
        return rows if rows.dtype == torch.float64 else rows.to(torch_dtype(self.parameters.dtype))

    def weight(self, given: dict[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """It takes the tensors that make it out of `given`."""
        p, packed, scales = self.parameters, given.pop("B"), given.pop("scales")
        scales = scales.to(dtype) if p.scheme.is_integer else scales
        others = [given.pop(name, None) for name in ("zeros", "order", "row_scales")]
        return layout.dequantize(p.scheme, packed, scales, *others, dtype=dtype)

    def _by_name(self, arguments: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        return dict(zip(self.parameters.signature.arguments, arguments, strict=True))

    def _with_fp8_inputs(
        self, x: torch.Tensor, weight: torch.Tensor, given: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """A norm's scale is one number for a row, so it goes with the scales of the rounding."""
        p = self.parameters
        if p.normalizes:
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + p.eps)
            x = rounded_to_fp8(x * (given.pop("norm_weight") + p.weight_offset)) * scale
            p = replace(p, prologue="none", eps=1e-5, weight_offset=0, rounding="deferred")
        else:
            x = rounded_to_fp8(x)
        return Reference(p).run(x, weight, *given.values())


class Unquantized(Dequantized):
    """A peer: cuBLAS, on weights that were dequantized before the clock started."""

    def __init__(self, parameters: QuantizedParameters) -> None:
        super().__init__(parameters)
        self._weights = WeakIdKeyDictionary()

    def run(self, *arguments: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        given = self._by_name(arguments)
        A, key = self.rows(given), given["B"]
        packed = {name: given.pop(name) for name in given.keys() & _WEIGHT_TENSORS}
        if key not in self._weights:
            self._weights[key] = self.weight(packed, A.dtype)
        return Builtin(self.parameters).run(A, self._weights[key], *given.values(), out=out)
