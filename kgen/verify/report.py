"""What was proved about a file, and how."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Literal

Method = Literal["gpu", "interpreted", "compiled"]
Status = Literal["passed", "failed", "not run"]

# The reasons why a check was not run.
NEEDS_A_GPU = "needs a GPU"
NEEDS_THOROUGH = "needs --thorough"
THROUGH_CUBLAS = "through torch's own product, and again through the Triton tile"
ONLY_REPEATS = "repeats code that other checks ran"
NEEDS_MEMORY = "needs more GPU memory"
NEEDS_RENDERING = "needs a file that this kgen rendered"
ONLY_COMPILED = "was only compiled, since Gluon has no interpreter"
NEEDS_KNOWN_TRITON = "needs a Triton whose Gluon the file knows"
AFTER_A_CRASH = "an earlier one ended the process"


@dataclass(frozen=True)
class Resources:
    shared_memory: int  # bytes
    registers: int  # in each thread
    spilled: int  # bytes in each thread

    @classmethod
    def most(cls, needs: Iterable["Resources"]) -> "Resources":
        return cls(*map(max, zip((0, 0, 0), *map(astuple, needs), strict=True)))


@dataclass(frozen=True)
class Check:
    method: Method
    tiles: str  # the target whose tiles were used
    name: str
    status: Status
    detail: str = ""
    architecture: str | None = None  # None in the interpreter
    resources: Resources | None = None  # the most that any kernel of a compiled check needs


@dataclass
class Report:
    path: Path
    checks: list[Check] = field(default_factory=list)
    unexecuted: list[int] = field(default_factory=list)  # lines of statements that nothing ran

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def proved(self) -> list[Method]:
        """The methods under which something passed and nothing failed."""
        failed = {check.method for check in self.failures}
        passed = (check.method for check in self.checks if check.status == "passed")
        return [method for method in dict.fromkeys(passed) if method not in failed]

    @property
    def passed(self) -> bool:
        return bool(self.proved) and not self.failures
