"""What a patch did, and what has happened to its modules' calls since."""

import weakref
from collections import Counter
from typing import Any, Self

from . import tracing


class Patch:
    """What `patch` did, by module name. As a context manager, it is undone on leaving.

    It also counts for deep copies of the model, and undoes them. Under torch.compile it counts
    each call as it is traced, not each time that it runs.
    """

    def __init__(self, strict: bool = False, error: type[Exception] = ValueError) -> None:
        self.swapped: dict[str, str] = {}  # the kernel that now runs there
        self.left: dict[str, str] = {}  # the reason
        self.missing: list[Any] = []  # for each model, the classes that no part stands for
        self.calls: Counter[str] = Counter()  # by kernel
        self.fallbacks: Counter[str] = Counter()  # calls that took the original path, by reason
        self.checks: Counter[int] = Counter()  # of drafts, by the tokens that a row gained
        self.strict, self._error, self.handle = strict, error, tracing.handle_of(self)
        self._installed: weakref.WeakSet[Any] = weakref.WeakSet()  # or it would keep the weights

    def undo(self) -> None:
        for forward in list(self._installed):
            forward.undo()
        self._installed.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = []
        for verb, outcomes in (("swapped", self.swapped), ("left", self.left)):
            lines.append(f"{verb} {len(outcomes)}")
            for outcome, count in Counter(outcomes.values()).items():
                example = next(name for name in outcomes if outcomes[name] == outcome)
                lines.append(f"  {count:4} like {example or 'the model'}: {outcome}")
        if self.calls or self.fallbacks:
            lines.append(f"{self.calls.total()} kernel calls, {self.fallbacks.total()} fallbacks")
            lines += [
                f"  {count:4} since {reason}" for reason, count in self.fallbacks.most_common()
            ]
        if checks := self.checks.total():
            tokens = sum(gained * count for gained, count in self.checks.items())
            lines.append(f"{tokens / checks:.2f} tokens accepted for each of {checks} checks")
        return "\n".join([*lines, *map(str, self.missing)])

    def count_call(self, kernel: str) -> None:
        tracing.call(self.handle, "_count", "calls", kernel)

    def count_fallback(self, module: Any, reason: str) -> None:
        tracing.call(self.handle, "_count", "fallbacks", reason)
        if self.strict:
            raise self._error(f"a {type(module).__name__} cannot take its kernel: {reason}")

    def require_swaps(self, training: bool) -> None:
        """`generate` is of no use to training."""
        names = [n for n in self.swapped if not training or n.rpartition(".")[2] != "generate"]
        if self.strict and not names:
            reasons = dict.fromkeys(self.left.values()) or ["kgen knows none of its modules"]
            raise self._error(f"nothing was swapped: {'; '.join(reasons)}")

    def _count(self, counter: str, key: str) -> None:
        """Not traced: a counter in a graph's guards would have it compiled again for every call."""
        getattr(self, counter)[key] += 1
