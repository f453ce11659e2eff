"""The tensors of one quantized weight in each format, and how they become our one layout."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...quantized import layout
from ...quantized.modules import PackedWeight
from ...quantized.scheme import Scheme
from .errors import CheckpointError
from .files import Stored
from .inventory import FLOATS, Inventory
from .quant_config import MARKS, Form

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of a word's columns, among its nibbles
_AT_ONCE = 2**23  # weights that are unpacked, which bounds the memory that loading adds
_WORDS, _INDICES = ("I32",), ("I32", "I64")
_Module = TypeVar("_Module", bound=PackedWeight)


class Repacked(NamedTuple):
    """The tensors of a `PackedWeight`."""

    packed: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    order: torch.Tensor | None
    row_scales: torch.Tensor | None = None
    row_divisors: torch.Tensor | None = None

    def module(
        self, kind: type[_Module], scheme: Scheme, dtype: torch.dtype, **others: Any
    ) -> _Module:
        return kind(scheme, *self[:-1], dtype, self.row_divisors, **others)


def mark_of(inventory: Inventory, module: str) -> Stored | None:
    """A tensor that only a quantized module has."""
    return next(filter(None, (inventory.peek(f"{module}.{name}") for name in MARKS)), None)


class StoredWeight:
    """Its tensors' names, dtypes and shapes are checked at once, and their values when read."""

    def __init__(self, inventory: Inventory, module: str, form: Form, n: int, k: int) -> None:
        self.form, self._n, self._k, self._scheme = form, n, k, form.scheme
        if self._scheme.in_words and k % 32:
            kind = "integers need" if self._scheme.is_integer else "FP4 needs"
            raise CheckpointError(f"{module} has {k} inputs, but {kind} a multiple of 32")
        self._tensors = self._claim(inventory, module)

    def read(self, device: torch.device, dtype: torch.dtype) -> Repacked:
        """`dtype` is that of the activations."""
        given = {role: each.read().to(device) for role, each in self._tensors.items()}
        if "shape" in given and (shape := given["shape"].tolist()) != [self._n, self._k]:
            raise CheckpointError(
                f"{self._tensors['shape']} says {shape}, not {[self._n, self._k]}"
            )
        if self._scheme.is_fp4:
            return self._read_fp4(given)
        scales = given["scales"].T if self._is_transposed else given["scales"]
        if not self._scheme.is_integer:
            scales = scales.float().reciprocal() if self.form.divides else scales.float()
        require_finite(scales, self._tensors["scales"])
        zeros, order = self._zeros(given), self._order(given)
        if not self._scheme.is_integer:
            return Repacked(_own(given["values"]), _own(self._spread(scales)), None, None)
        zeros = None if zeros is None else _own(zeros.to(dtype))
        return Repacked(
            self._repack(given["values"], order), _own(self._spread(scales)), zeros, order
        )

    @property
    def _is_transposed(self) -> bool:
        return self.form.layout in ("gptq", "gptq_v2", "awq")

    def _claim(self, inventory: Inventory, module: str) -> dict[str, Stored]:
        """By their roles."""
        n, k, scheme, kind = self._n, self._k, self._scheme, self.form.layout
        blocks, groups = scheme.scales_shape(n, k)
        words_of_n, words_of_k = (-(-size * scheme.bits // 32) for size in (n, k))
        tensors: dict[str, Stored] = {}

        def claim(role: str, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> None:
            tensors[role] = inventory.claim(f"{module}.{name}", dtypes, *shapes)

        def has(name: str) -> bool:
            return inventory.peek(f"{module}.{name}") is not None

        if scheme.is_fp4:
            claim("values", "weight" + "_packed" * has("weight_packed"), ["U8"], (n, k // 2))
            octets = ["F8_E4M3"] if scheme.has_row_scales else ["U8", "F8_E8M0"]
            claim("scales", "weight_scale", octets, (n, groups))
            if scheme.has_row_scales:
                name = "weight_global_scale" if self.form.divides else "weight_scale_2"
                claim("tensor's scale", name, FLOATS, (), (1,))
        elif self._is_transposed:
            claim(
                "values", "qweight", _WORDS, (k, words_of_n) if kind == "awq" else (words_of_k, n)
            )
            claim("scales", "scales", FLOATS, (groups, n))
            if scheme.zero_points or has("qzeros"):
                claim("zeros", "qzeros", _WORDS, (groups, words_of_n))
        else:
            # ModelOpt keeps axes of one within its blocks, and several makers drop that of a row.
            shapes: list[tuple[int, ...]]
            shapes = [(blocks, groups), (blocks, 1, groups, 1), *[(blocks,)] * (groups == 1)]
            shapes = [(), (1,), (1, 1)] if self.form.one_scale else shapes
            if kind == "bytes":
                claim("values", "weight", ["I8" if scheme.is_integer else "F8_E4M3"], (n, k))
            else:
                claim("values", "weight_packed", _WORDS, (n, words_of_k))
                claim("shape", "weight_shape", _INDICES, (2,))
            floats = FLOATS if scheme.is_integer else (*FLOATS, "F8_E8M0")
            claim("scales", "weight_scale" + "_inv" * has("weight_scale_inv"), floats, *shapes)
            zeros = inventory.peek(f"{module}.weight_zero_point")
            if zeros and zeros.dtype in _WORDS and kind != "bytes":
                claim("zeros", "weight_zero_point", _WORDS, (words_of_n, groups))
            elif zeros or scheme.zero_points:
                dtypes = ["I8"] if scheme.is_integer else ["F8_E4M3", "I8", *FLOATS]
                claim("signed zeros", "weight_zero_point", dtypes, *shapes)
        name = "g_idx" if self._is_transposed else "weight_g_idx"
        if scheme.is_integer and (scheme.act_order or has(name)):
            claim("groups", name, _INDICES, (k,))
        return tensors

    def _read_fp4(self, given: Mapping[str, torch.Tensor]) -> Repacked:
        scales, whole = _own(given["scales"].view(torch.uint8)), given.get("tensor's scale")
        require_finite(layout.fp4_scales(self._scheme, scales), self._tensors["scales"])
        divisors = None
        if whole is not None:
            whole = _own(whole.float().reshape(1, 1).expand(self._n, 1))
            if self.form.divides:
                whole, divisors = whole.reciprocal(), whole
            require_finite(whole, self._tensors["tensor's scale"])
        return Repacked(self._repack(given["values"], None), scales, None, None, whole, divisors)

    def _spread(self, factors: torch.Tensor) -> torch.Tensor:
        """Kernels take a whole tensor's scale or zero once for each row."""
        if self.form.one_scale:
            return factors.reshape(1, 1).expand(self._n, 1)
        return factors.reshape(self._scheme.scales_shape(self._n, self._k))

    def _zeros(self, given: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """`[N, G]`, in the unsigned range. Those of a symmetric weight are only checked."""
        bits, middle = self._scheme.bits, 2 ** (self._scheme.bits - 1)
        if (role := next((r for r in ("zeros", "signed zeros") if r in given), None)) is None:
            return None
        if role == "signed zeros":
            zeros = self._spread(given[role].float() + middle)
        else:
            words = given[role] if self._is_transposed else given[role].T
            if self.form.layout == "gptq" and self._scheme.zero_points:
                # Each is stored minus one, and a zero of 0 has borrowed from its neighbour.
                words = words + (0x11111111 if bits == 4 else 0x01010101)
            zeros = self._split(words).T[: self._n]
        if self._scheme.zero_points:
            return zeros
        # GPTQ's packers disagree on the minus one, but a symmetric zero can only be the middle.
        spellings = (middle, middle - 1) if self.form.layout.startswith("gptq") else (middle,)
        if not any((zeros == each).all() for each in spellings):
            raise CheckpointError(
                f"{self._tensors[role]} has a zero that is not the middle of its range, "
                "but config.json says that it is symmetric"
            )
        return None

    def _order(self, given: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """The columns, so that each group's lie together."""
        if "groups" not in given:
            return None
        if not self._scheme.act_order and (given["groups"] == -1).all():
            return None  # compressed-tensors' mark for none
        groups, order = given["groups"].sort(stable=True)
        columns = torch.arange(self._k, device=groups.device)
        size, stored = self._scheme.group_size or self._k, self._tensors["groups"]
        if (groups != columns // size).any():
            raise CheckpointError(f"{stored} does not put the columns in groups of {size}")
        if not self._scheme.act_order and (order != columns).any():
            raise CheckpointError(f"{stored} has an activation order, but config.json has none")
        return order.int() if self._scheme.act_order else None

    def _repack(self, values: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
        bits, step = self._scheme.bits, max(_AT_ONCE // self._k // 8, 1) * 8
        packed = values.new_empty(self._n, self._k * bits // 32, dtype=torch.int32)
        for top in range(0, self._n, step):
            rows = self._rows(values, top, min(top + step, self._n))
            packed[top : top + step] = layout.pack(rows if order is None else rows[:, order], bits)
        return packed

    def _rows(self, values: torch.Tensor, top: int, end: int) -> torch.Tensor:
        """Unsigned, one to a byte. `top` is a multiple of 8."""
        if self.form.layout == "bytes":
            return values[top:end].view(torch.uint8) ^ 128
        if self.form.layout == "awq":
            return self._split(values[:, top // 8 : -(-end // 8)]).T[: end - top]
        return self._split((values.T if self._is_transposed else values)[top:end])

    def _split(self, words: torch.Tensor) -> torch.Tensor:
        """The integers of each word, side by side along the last axis."""
        octets = _own(words).view(torch.uint8)
        if self._scheme.bits == 8:
            return octets
        nibbles = split_nibbles(octets).view(*words.shape, -1)
        return (nibbles[..., _AWQ_PLACES] if self.form.layout == "awq" else nibbles).flatten(-2)


def split_nibbles(octets: torch.Tensor) -> torch.Tensor:
    """The low one comes first."""
    return torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)


def require_finite(scales: torch.Tensor, stored: Stored) -> None:
    if not scales.isfinite().all():
        raise CheckpointError(f"{stored} has a scale that is not finite")


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """With the usual strides, also along an axis of one, and no view of a file."""
    return tensor.clone(memory_format=torch.contiguous_format)
