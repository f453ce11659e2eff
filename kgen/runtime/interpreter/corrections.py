"""Makes the interpreter's results those of a GPU."""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from kgen.runtime.interpreter.wrapping import Builder, Handle, Patch, wraps

# Inline assembly by its first word. Each takes the operands as arrays.
_INSTRUCTIONS: dict[str, Callable[..., np.ndarray[Any, Any]]] = {
    "tanh.approx.f32": np.tanh,
    "prefetch.global.L2": lambda address, *_: np.zeros(address.shape),
}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_LOGIC = ("and", "or", "xor", "lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne")


@functools.cache
def install() -> None:
    np.seterr(all="ignore")  # masked lanes and NaN cases compute nonsense on purpose
    _mend_fma()
    _mend_bfloat16()
    _mend_float8()
    _mend_scalars()
    _mend_dot()
    _add_missing_instructions()


def _mend_fma() -> None:
    def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
        """The product is not rounded."""
        exact = x.data.astype(np.float64) * y.data + z.data
        return Handle(exact.astype(z.data.dtype), z.dtype.scalar)

    Builder.create_fma = fma


def _is_bfloat16(value: object) -> bool:
    # A comparison's result keeps its operands' tag, but holds booleans.
    handle: Any = value
    return isinstance(value, Handle) and handle.dtype.scalar.is_bf16() and handle.data.dtype != bool


def _decode(value: Any) -> Any:
    """A bfloat16 handle, which holds raw bits, as float32. Anything else as it is."""
    if not _is_bfloat16(value):
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _encode(values: Any) -> Any:
    """Round to the nearest bfloat16, ties to even."""
    floats = np.asarray(values, dtype=np.float32)
    bits = floats.view(np.uint32)
    rounded = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    rounded[np.isnan(floats)] = 0x7FFF
    return Handle(rounded, tl.bfloat16)


def _mend_bfloat16() -> None:
    Builder.get_bf16 = lambda builder, value: _encode([value])

    @wraps(Builder, "cast_impl")
    def cast(original: Patch, builder: Any, source: Any, to: Any) -> Any:
        if to.scalar.is_bf16():
            return _encode(_decode(source).data)
        return original(builder, _decode(source), to)

    @wraps(Builder, "create_fp_to_fp")
    def convert(original: Patch, builder: Any, source: Any, to: Any, rounding: Any) -> Any:
        truncates = rounding is not None and rounding.name == "RTZ"
        if truncates or to.scalar.is_fp8() or source.dtype.scalar.is_fp8():
            return original(builder, source, to, rounding)
        return builder.cast_impl(source, to)

    @wraps(Builder, "unary_op", "binary_op", "ternary_op", "create_fma")
    def arithmetic(original: Patch, builder: Any, *operands: Any) -> Any:
        if not any(map(_is_bfloat16, operands)):
            return original(builder, *operands)
        result = original(builder, *map(_decode, operands)).data
        return Handle(result, tl.int1) if result.dtype == bool else _encode(result)

    def retyped(tensor: Any, handle: Any) -> Any:
        is_block = tensor.type.is_block()
        return tl.tensor(
            handle, tensor.type.with_element_ty(handle.dtype) if is_block else handle.dtype
        )

    def reduction(original: Patch, operation: Any, inputs: Any) -> Any:
        first, *rest = inputs
        if not _is_bfloat16(first.handle):
            return original(operation, inputs)
        results = original(operation, (retyped(first, _decode(first.handle)), *rest))
        result, *others = results if isinstance(results, list | tuple) else [results]
        if not result.dtype.is_floating():  # an index
            return results
        return [retyped(result, _encode(result.handle.data)), *others]

    wraps(interpreter.ReduceOps, "apply_impl")(reduction)
    wraps(interpreter.ScanOps, "apply_impl")(reduction)


def _from_float8(handle: Any) -> Any:
    """An e4m3 handle, which holds raw bits, as float32. Any other as it is."""
    if not handle.dtype.scalar.is_fp8e4nv():
        return handle
    return Handle(torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy(), tl.float32)


def _mend_float8() -> None:
    """Triton's own conversions lose NaN, round ties up, and drop the carry of a rounding."""

    @wraps(Builder, "create_fp_to_fp")
    def convert(original: Patch, builder: Any, source: Any, to: Any, rounding: Any) -> Any:
        if source.dtype.scalar.is_fp8e4nv():
            return builder.cast_impl(_from_float8(source), to)
        if to.scalar.is_fp8e4nv() and rounding.name == "RTNE":
            values = torch.tensor(_decode(source).data).float().clamp(-448, 448)  # a GPU saturates
            return Handle(values.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), to.scalar)
        return original(builder, source, to, rounding)


def _mend_scalars() -> None:
    @wraps(interpreter, "_implicit_cvt")
    def argument(original: Patch, value: object) -> Any:
        if isinstance(value, float):  # a real launch passes it as float32
            return tl.tensor(Handle(np.array([value], np.float32), tl.float32), tl.float32)
        return original(value)

    @wraps(Builder, "create_splat")
    def splat(original: Patch, builder: Any, type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:  # a comparison, which would spread as its operands' type
            scalar = Handle(scalar.data, tl.int1)
        return original(builder, type, scalar)

    @wraps(tl.constexpr, *(f"__{name}__" for name in _ARITHMETIC + _LOGIC))
    def with_a_constant(original: Patch, constant: Any, other: Any) -> Any:
        result = original(constant, other)  # it wraps even a tensor as a constant
        return result.value if isinstance(result.value, tl.tensor) else result

    @wraps(interpreter, "_patch_lang_tensor")
    def loop_bound(original: Patch, tensor: Any, scope: Any) -> None:
        original(tensor, scope)  # its __index__ fails on numpy 2.4 and later
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _mend_dot() -> None:
    def operand(handle: Any, tf32: bool) -> torch.Tensor:
        data = _decode(handle).data
        if tf32 and handle.dtype.scalar.is_fp32():  # tensor cores drop 13 bits of the mantissa
            data = (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return torch.from_numpy(data if data.flags.writeable else data.copy()).float()

    @wraps(Builder, "create_dot")
    def dot(
        original: Patch, builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any
    ) -> Any:
        a, b = _from_float8(a), _from_float8(b)
        if not (a.dtype.scalar.is_standard_floating() and total.data.dtype == np.float32):
            return original(builder, _decode(a), _decode(b), total, precision, *rest)
        tf32 = precision.name == "TF32"
        # The caller's autocast and modes must not reach into a kernel.
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            product = (operand(a, tf32) @ operand(b, tf32)).numpy()
        return Handle(product + total.data, tl.float32)


def _add_missing_instructions() -> None:
    # Programs run one after another here, so there is no earlier kernel to wait for.
    for module in (tl.extra.cuda, importlib.import_module("triton.language.extra.cuda")):
        vars(module).update(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)

    def inline_asm(builder: Any, text: str, _: str, operands: Any, types: Any, *rest: Any) -> Any:
        name = text.split()[0]
        if name not in _INSTRUCTIONS:
            raise NotImplementedError(f"the interpreter cannot run the instruction {name}")
        result = _INSTRUCTIONS[name](*(operand.data for operand in operands))
        handle = Handle(result.astype(interpreter._get_np_dtype(types[0])), types[0].scalar)
        return SimpleNamespace(get_result=lambda index: handle)

    Builder.create_inline_asm = inline_asm
