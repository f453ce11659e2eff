"""What a quantization config says of each module's weight, for `load` and `kgen init` alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...quantized.scheme import Scheme

MARKS: tuple[str, ...] = (
    "qweight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
)  # of a quantized module
MARKS += ("down_proj_blocks", "down_proj_scale", "down_proj_scale_inv")  # and of stacked experts
# Linear layers whose weights a kernel needs in 16 bits.
EXPANDED = (".shared_expert_gate", ".router.proj", ".kv_b_proj")
ANY, HEAD = re.compile(""), re.compile(r"(.*\.)?lm_head$")
_ROUTERS = re.compile(r"(.*\.)?(gate|router|shared_expert_gate)$")  # quantizers skip them unasked

Renaming = tuple[str, Sequence[str]]  # a part of a module's name, and its other spellings


@dataclass(frozen=True)
class Form:
    """How one weight is stored."""

    layout: (
        str  # "gptq", "gptq_v2", "awq", "pack-quantized", "bytes" for FP8 and int8, or "nibbles"
    )
    scheme: Scheme
    one_scale: bool = False  # for the whole tensor
    divides: bool = False  # the values are divided by their scales, or in NVFP4 by the tensor's


@dataclass(frozen=True)
class QuantConfig:
    """Patterns match the start of a module's name, in any of its spellings."""

    rules: Sequence[tuple[re.Pattern[str], Form | None]]  # the first that matches holds
    left_out: Sequence[re.Pattern[str]] = ()
    required: Sequence[re.Pattern[str]] = ()  # a quantized module matches them all
    # By the whole name of a module or of its parent, before any rule. There may be thousands.
    named: Mapping[str, Form | None] = field(default_factory=dict)
    renamings: Sequence[Renaming] = ()
    quantized: frozenset[str] | None = None  # the modules that the checkpoint shows to be

    def with_tensors(self, names: Iterable[str]) -> "QuantConfig":
        parts = (name.rpartition(".") for name in names)
        return replace(self, quantized=frozenset(path for path, _, role in parts if role in MARKS))

    def form_of(self, path: str, stored_as: str) -> Form | None:
        """Of a module whose tensors show that it is quantized."""
        names = {*self._spellings(path), stored_as}
        parents = {name.rsplit(".", depth)[0] for name in names for depth in (1, 2)}
        for name in (*sorted(names), *sorted(parents)):
            if name in self.named:
                return self.named[name]
        return next((form for rule, form in self.rules if any(map(rule.match, names))), None)

    def scheme_of(self, path: str) -> Scheme | None:
        """What `load` will make of a linear layer, or without tensors, what the config implies."""
        names = self._spellings(path)

        def matches(pattern: re.Pattern[str]) -> bool:
            return any(map(pattern.match, names))

        if self.quantized is not None:
            stored = self.quantized & {*names, path.removeprefix("model."), stack_of(path)}
        elif any(map(matches, [*self.left_out, _ROUTERS])) or not all(map(matches, self.required)):
            return None
        else:
            stored = frozenset([path])
        form = self.form_of(path, min(stored)) if stored else None
        return form.scheme if form else None

    def _spellings(self, path: str) -> set[str]:
        names = {path}
        for part, others in self.renamings:
            names |= {re.sub(part, other, name) for name in names for other in others}
        return names


def stack_of(path: str) -> str:
    """The module that has a projection. Experts are stored one by one, but have one module."""
    return re.sub(r"(?<=\.experts)\.\d+\..*", "", path)
