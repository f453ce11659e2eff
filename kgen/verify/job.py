"""One file, one set of tiles, one method: the unit of work that a worker is given."""

from dataclasses import dataclass

from kgen.kit.targets import Target
from kgen.runtime.worker import InWorker
from kgen.verify.report import Check, Method, Resources, Status
from kgen.workspace.project import Kernel


@dataclass(frozen=True)
class Options:
    seed: int = 0
    thorough: bool = False
    only: str | None = None  # run only the checks with this name
    fail_fast: bool = False  # stop at a file's first failure

    @property
    def runs_repeats(self) -> bool:
        """Whether to run the checks that only repeat code which other checks came to."""
        return self.thorough or self.only is not None

    def selects(self, name: str) -> bool:
        """The sizes that the interpreter shrinks a case to are no part of what a user must name."""
        return self.only in (None, name, name.partition(", at ")[0])


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    method: Method
    tiles: Target
    options: Options
    architecture: str | None = None
    # Whether the file is meant for this architecture with these tiles, or merely serves it.
    primary: bool = True
    # Whether another job compiles these tiles for a GPU of this maker with less shared memory.
    has_stand_in: bool = False
    # The lines that have been interpreted with the file's other sets of tiles.
    interpreted_lines: frozenset[int] = frozenset()

    def outcome(
        self, name: str, status: Status, detail: str = "", resources: Resources | None = None
    ) -> Check:
        return Check(
            self.method, self.tiles.name, name, status, detail, self.architecture, resources
        )


@dataclass(frozen=True)
class Started:
    """Sent before each check, so that a crash can be blamed on it."""

    name: str


@dataclass(frozen=True)
class Reached:
    """What of the file a check came to. Sent before its outcome."""

    kernels: frozenset[str]
    lines: frozenset[int]


perform = InWorker("kgen.verify.checks:run_checks")
