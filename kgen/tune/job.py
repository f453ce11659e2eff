"""The search for one bucket's tile: what a worker is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.codegen.tiles import Tables
from kgen.kit.buckets import Bucket
from kgen.kit.targets import Target
from kgen.runtime.worker import InWorker
from kgen.specs.spec import Spec


@dataclass(frozen=True)
class Job:
    spec: Spec
    tables: Tables  # the tiles that the other stages keep meanwhile
    target: Target
    stage: str
    bucket: Bucket
    candidates: Sequence[Any]
    compile_in_parallel: bool = True
    tries_cublas: bool = False  # against the fastest of the candidates


@dataclass(frozen=True)
class Trying:
    """Sent before a candidate runs, so that a crash can be blamed on it. None is no single one."""

    tile: Any | None


@dataclass(frozen=True)
class Dropped:
    tile: Any
    reason: str


@dataclass(frozen=True)
class Timed:
    tile: Any
    times_us: tuple[float, ...]  # one for each of the bucket's sizes


@dataclass(frozen=True)
class Won(Timed):
    pass


Event = Trying | Dropped | Timed


perform = InWorker("kgen.tune.search:search")
