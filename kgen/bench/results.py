"""What a benchmark is asked, and what it finds. Times are in microseconds, but for a workload's."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kgen.planner.config import Document
from kgen.runtime.worker import InWorker
from kgen.workspace.project import Kernel

OURS = "kgen"
OWN_KERNELS = "kgen without cuBLAS"
CUBLAS_NOTE = "* The file hands this size to cuBLAS, through torch."
TRANSFORMERS, COMPILED = "transformers", "compiled"  # the second with its static cache
CONTINUOUS, VLLM = "generate_batch", "vllm"  # the first with kgen's kernels
ENGINES = (OURS, CONTINUOUS, VLLM, TRANSFORMERS)
WORKLOADS = {
    "token": "ms a token",
    "prompt": "ms to the first token",
    "offline": "tokens a second",
    "rollouts": "tokens a second",
}


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    sizes: Sequence[int] = ()  # in place of the family's own workloads
    peer_files: Sequence[Path] = ()
    without: Sequence[str] = ()  # built-in peers to leave out


@dataclass(frozen=True)
class Limits:
    """Measured on this GPU, with a large torch.add and a large bfloat16 matrix product."""

    bytes_per_us: float
    flops_per_us: float


@dataclass(frozen=True)
class Measurement:
    graph_us: float  # device time in a CUDA graph
    eager_us: float  # wall time of a call in a loop
    idle_us: float  # one call on an idle GPU, host and device
    extra_bytes: int  # peak memory beyond the arguments and the results


@dataclass(frozen=True)
class Row:
    workload: str
    floor_us: float  # its bytes or its arithmetic at the limit, whichever takes longer
    contenders: dict[str, Measurement]
    cublas: bool = False  # the file handed this call to torch's own product

    @property
    def label(self) -> str:
        return self.workload + " *" * self.cublas

    def speedup(self, peer: str, clock: str = "graph_us") -> float:
        return float(getattr(self.contenders[peer], clock) / getattr(self.contenders[OURS], clock))


@dataclass
class Result:
    name: str
    limits: Limits | None = None
    rows: list[Row] = field(default_factory=list)
    failure: str | None = None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.rows[0].contenders if name != OURS] if self.rows else []

    def mean(self, clock: str) -> float:
        return statistics.geometric_mean(getattr(row.contenders[OURS], clock) for row in self.rows)

    def mean_speedup(self, peer: str, clock: str = "graph_us") -> float:
        return statistics.geometric_mean(row.speedup(peer, clock) for row in self.rows)


@dataclass(frozen=True)
class ModelJob:
    document: Document
    batches: Sequence[int]
    context: int
    tokens: int
    without: Sequence[str] = ()
    accepted: Sequence[float] = ()  # tokens for each check of drafts


@dataclass(frozen=True)
class Drafted:
    batch: int
    drafts: str
    gained: float  # tokens for each check
    call_us: float  # by the wall clock, its prompt included
    token_us: float  # for each after the first


@dataclass(frozen=True)
class Generation:
    token_us: float  # the wall time of a call, its prompt included, for each new token
    first_call_us: float
    peak_bytes: int


@dataclass(frozen=True)
class ModelRow:
    batch: int
    step_us: float  # device time, from a token to the next one's logits
    floor_us: float  # for the weights and the cache at the limit
    generations: dict[str, Generation]
    prefill_us: dict[str, float]


@dataclass(frozen=True)
class ServingJob:
    document: Document
    engine: str
    workloads: Sequence[str]


@dataclass(frozen=True)
class Served:
    engine: str
    workload: str
    value: float  # in the workload's unit

    @property
    def shown(self) -> str:
        return f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.2f}"


perform = InWorker("kgen.bench.measure:measure")
perform_model = InWorker("kgen.bench.generation:measure_model")
perform_drafts = InWorker("kgen.bench.speculation:measure")
perform_serving = InWorker("kgen.bench.serving:serve")
