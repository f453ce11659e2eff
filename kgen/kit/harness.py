"""What a family gives the verifier and the benchmark: the half of its contract that needs torch."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kgen.kit.buckets import Size
from kgen.kit.compare import Tolerance
from kgen.kit.tensors import Tensors

# Anything with the family's entry points: a generated module, the reference or a peer.
Implementation = Any

# Runs an implementation once and returns what can be observed: tensors, in any nesting.
Call = Callable[[], Any]


class Reach(enum.IntEnum):
    """Where a check is cheap enough to run."""

    ANYWHERE = 0
    GPU = 1
    THOROUGH = 2  # on a GPU, with --thorough


@dataclass(frozen=True)
class Case:
    """A call whose results are compared with the reference's.

    `prepare` does all the set-up, taking each tensor from `Tensors`, and returns the call. It is
    run once for each implementation. Tensors made as outputs or as `written` are observed along
    with what the call returns, and every other one must come back unchanged.
    """

    name: str
    prepare: Callable[[Implementation, Tensors], Call]
    tolerance: Tolerance = field(default_factory=Tolerance)
    reach: Reach = Reach.ANYWHERE
    # Take the tile for this size instead, so that a small case can test a large bucket's tile.
    as_size: Size | None = None
    # Run this case with every set of tiles, and compile it for the GPUs that the portable ones
    # serve. Such cases must reach every tile between them.
    everywhere: bool = False
    # It only tries one more size. Without --thorough, the interpreter runs it only if it takes a
    # path that no earlier case took.
    extra: bool = False
    compiled: bool = True  # False if it needs no code that another case does not compile
    since: int = 1  # files of an earlier format did not guarantee this


@dataclass(frozen=True)
class Promise:
    """A property of the generated module. `check` raises MismatchError if it does not hold."""

    name: str
    check: Callable[[Implementation, Tensors], None]
    reach: Reach = Reach.ANYWHERE
    since: int = 1  # files of an earlier format did not guarantee this
    everywhere: bool = True  # False if it is about the host code, and so holds for any tiles


@dataclass(frozen=True)
class Workload:
    """A case to time, and the least work that any implementation must do for it."""

    case: Case
    bytes_moved: int
    matrix_flops: int = 0
    # False for a call that keeps its data in the cache in real use as well.
    cold: bool = True


class Harness(ABC):
    bench_sizes: Sequence[Size]
    # Three small sizes, in different buckets if there are several, for the checks that all
    # families share: CUDA graphs, torch.compile, streams.
    sample_sizes: Sequence[Size] = (1, 17, 64)
    # One at which a Gluon kernel's programs take several tiles each, if no sample is that large.
    racing_size: Size | None = None
    # How many calls must agree to the bit.
    repeats: int = 100

    @abstractmethod
    def reference(self) -> Implementation:
        """The definition in torch. Given float64 tensors, it must stay in float64.

        Where right results can differ, it may have either of two methods that give more references:
        `at_ties()` round a value near a tie the other way, and `rounded_otherwise()` round at the
        same precision but with other errors. `on_other_grids()` stands in for the latter where a
        tolerance has `few_terms`.
        """

    @abstractmethod
    def peers(self) -> Mapping[str, Implementation]:
        """What users would run otherwise."""

    @abstractmethod
    def sample(self, size: Size) -> Case:
        """An ordinary call of this size, on contiguous and aligned tensors."""

    @abstractmethod
    def workload(self, size: Size) -> Workload: ...

    @abstractmethod
    def cases(self, limits: Sequence[Size]) -> Iterable[Case]:
        """Cases with distinct names that reach every tile, given where the file's buckets end."""

    def quick_sample(self) -> Case:
        """An ordinary call that the interpreter can afford several times."""
        return self.sample(self.sample_sizes[0])

    def reduced(self) -> "Harness | None":
        """One with smaller cases, for the interpreter without --thorough. Their names must differ.

        The cases that run `everywhere` keep their size.
        """
        return None

    def with_gradients(self) -> "Harness | None":
        """One whose samples and workloads take a backward pass too, if the file has one."""
        return None

    def promises(self) -> Iterable[Promise]:
        return ()

    def workloads(self) -> Iterable[Workload]:
        """What `kgen bench` times unless it is given sizes."""
        return map(self.workload, self.bench_sizes)

    def screening(self, sizes: Sequence[Size]) -> Iterable[Case]:
        """What a candidate tile must pass before it is timed at these sizes."""
        last = sizes[-1]
        beyond = tuple(size + 1 for size in last) if isinstance(last, tuple) else last + 1
        return [self.sample(sizes[0]), self.sample(beyond)]


class Compiled:
    """An implementation's `run` under torch.compile, specialized to each shape that it meets."""

    def __init__(self, implementation: Implementation) -> None:
        torch.compiler.reset()  # or guards left by earlier shapes would slow down eager calls
        self.run = torch.compile(implementation.run, dynamic=False, fullgraph=True)
