"""Compiles exactly what a call would launch, for any architecture, with or without a GPU."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from kgen.kit.targets import Target
from kgen.verify import valueless, waiting
from kgen.verify.report import Resources

Compilation = Callable[[], Any]
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100


@contextmanager
def recorded_launches() -> Iterator[list[Compilation]]:
    """Launch nothing. Instead, list a function for each launch that compiles its kernel."""
    compilations: list[Compilation] = []
    run = JITFunction.run

    def record(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        compilations.append(partial(run, kernel, *arguments, warmup=True, **options))

    with mock.patch.object(JITFunction, "run", record), valueless.skipping_torch():
        yield compilations


@contextmanager
def recorded_specializations() -> Iterator[list[tuple[str, str]]]:
    """Compile and launch nothing. List each launch's kernel, and Triton's key for its code.

    It misses kernels that have been compiled, so use it on a fresh module.
    """
    keys: list[tuple[str, str]] = []

    def record(kernel: Any, key: str, *_: Any) -> None:
        keys.append((kernel.fn.__name__, key))

    with mock.patch.object(JITFunction, "_do_compile", record), valueless.skipping_torch():
        yield keys


def are_done(compilations: Iterable[Compilation]) -> bool:
    """Whether their module has compiled the very same code before."""
    with recorded_specializations() as missing:
        for compile in compilations:
            compile()
    return not missing


@contextmanager
def pretending(gpu: Target) -> Iterator[None]:
    """Make Triton believe that this GPU is the current one."""
    # This code never runs, and its table of lines takes a third of the assembler's time.
    without_lines = mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1")
    with mock.patch.object(driver, "_active", _AbsentGpu(gpu)), without_lines:
        yield


def fault(kernel: Any, gpu: Target, early_pointers: Collection[str] = ()) -> str | None:
    """What is wrong with a kernel that the compiler accepted."""
    metadata = kernel.metadata
    if metadata.shared > gpu.shared_memory:
        return f"needs {metadata.shared:,} B of shared memory, of {gpu.shared_memory:,}"
    if (getattr(metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        return f"needs {metadata.tmem_size} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
    # A race that the interpreter cannot show, and a GPU only rarely does.
    is_dependent = getattr(metadata, "launch_pdl", False)
    code = kernel.asm["ttir" if "ttir" in kernel.asm else "ttgir"]  # Gluon starts with the second
    return waiting.fault(code, early_pointers) if is_dependent else None


def dumped(kernel: Any, option: str) -> str:
    """What cuobjdump prints of an NVIDIA kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True)


@lru_cache(maxsize=64)  # many cases launch the same kernel
def resources(kernel: Any) -> Resources:
    if "cubin" not in kernel.asm:
        report, registers, spilled = (
            kernel.asm["amdgcn"],
            "vgpr_count",
            "private_segment_fixed_size",
        )
    else:
        report, registers, spilled = dumped(kernel, "-res-usage"), "REG", "STACK"

    def figure(name: str) -> int:
        return int(re.findall(rf"\b{name}:\s*(\d+)", report)[0])

    return Resources(kernel.metadata.shared, figure(registers), figure(spilled))


@dataclass(frozen=True)
class _AbsentGpu:
    gpu: Target

    def get_current_target(self) -> Any:
        architecture = str(self.gpu.architecture)
        if architecture.startswith("sm_"):
            return GPUTarget("cuda", int(architecture.removeprefix("sm_")), self.gpu.warp_size)
        return GPUTarget("hip", architecture, self.gpu.warp_size)

    def get_current_device(self) -> str:
        return self.gpu.name  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device: str) -> int:
        return 0
