"""A checkpoint's quantized weights, and the packed modules that they become.

transformers loads the rest, with a placeholder for each of these weights. None is read before all
are known to fit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from ...ffn.experts import Experts, Router
from ...parts import Table, find
from ...quantized import layout
from ...quantized.modules import PackedLinear
from .errors import CheckpointError
from .experts import StoredExperts
from .files import Stored
from .formats import StoredWeight, mark_of
from .inventory import FLOATS, Inventory
from .quant_config import EXPANDED, Form, QuantConfig
from .stacks import StoredStacks, names_of

_Weight = Stored | StoredWeight
_Make = Callable[[Any, torch.device], nn.Module]  # from the module that transformers loaded


class Filling:
    def __init__(
        self, empty: Any, inventory: Inventory, quant_config: QuantConfig | None, parts: Table
    ) -> None:
        """`empty` is the model on the meta device."""
        self._inventory, self._quant_config, self._dtype = inventory, quant_config, empty.dtype
        self._wanted = empty.state_dict()
        self._placeholders: list[str] = []
        self._expanded: dict[str, StoredWeight] = {}
        self._steps: dict[str, tuple[int, _Make]] = {}  # with the weights that each reads
        for path, module in empty.named_modules():
            if isinstance(part := find(parts, module), Experts):
                self._plan_experts(path, module)
            elif f"{path}.weight" in self._wanted and mark_of(inventory, path):
                self._plan_quantized(path, module, isinstance(part, Router))

    @property
    def paths(self) -> list[str]:
        """Of the modules that stay packed."""
        return list(self._steps)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A placeholder takes no memory. It equals nothing, so transformers ties nothing to it."""
        nan, cpu = torch.tensor(torch.nan, dtype=self._dtype), torch.device("cpu")
        tensors = {name: nan.expand(self._wanted[name].shape) for name in self._placeholders}
        for name, weight in self._expanded.items():
            parts = weight.read(cpu, self._dtype)
            tensors[name] = layout.dequantize(weight.form.scheme, *parts, dtype=self._dtype)
        return tensors

    def run(self, model: Any, device: torch.device) -> None:
        if not self._steps:
            return
        total = sum(size for size, _ in self._steps.values())
        with tqdm(total=total, desc="Repacking", unit=" weights", unit_scale=True) as progress:
            for path, (size, make) in self._steps.items():
                if hasattr(model.get_submodule(path), "base_layer"):  # within a LoRA
                    path += ".base_layer"
                model.set_submodule(path, make(model.get_submodule(path), device))
                progress.update(size)
        for module in model.modules():
            _unify_scales([each for each in module.children() if isinstance(each, PackedLinear)])

    def _claim(self, path: str, n: int, k: int) -> _Weight:
        self._drop_bias(path, n)
        if (mark := mark_of(self._inventory, path)) is None:
            return self._inventory.claim(f"{path}.weight", FLOATS, (n, k))
        return StoredWeight(self._inventory, path, self._form_of(path, mark), n, k)

    def _form_of(self, path: str, mark: Stored) -> Form:
        config, stored_as = self._quant_config, mark.name.rpartition(".")[0]
        if not (form := config.form_of(path, stored_as) if config else None):
            raise CheckpointError(f"{mark} is quantized, but config.json does not say how")
        return form

    def _is_stored(self, weight: str) -> bool:
        inventory = self._inventory
        return bool(inventory.peek(weight) or mark_of(inventory, weight.rpartition(".")[0]))

    def _drop_bias(self, path: str, n: int) -> None:
        """Some packers write zeros where a model has none."""
        if f"{path}.bias" not in self._wanted and self._inventory.peek(f"{path}.bias"):
            bias = self._inventory.claim(f"{path}.bias", FLOATS, (n,))
            if bias.read().any():
                raise CheckpointError(f"{bias} has no place in the model of config.json")

    def _plan_quantized(self, path: str, module: Any, is_router: bool) -> None:
        """Embeddings, routers and a few others have no packed form, so they are expanded."""
        is_router = is_router or path.endswith(EXPANDED)
        expands = is_router or isinstance(module, nn.Embedding)
        if not expands and type(module) is not nn.Linear:
            raise CheckpointError(f"{path} is a quantized {type(module).__name__}, not a Linear")
        n, k = module.weight.shape
        weight = self._claim(path, n, k)
        assert isinstance(weight, StoredWeight)
        if expands:
            self._expanded[f"{path}.weight"] = weight
            return

        def make(linear: Any, device: torch.device) -> nn.Module:
            tensors = weight.read(device, self._dtype)
            return tensors.module(PackedLinear, weight.form.scheme, self._dtype, bias=linear.bias)

        self._placeholders.append(f"{path}.weight")
        self._steps[path] = (n * k, make)

    def _plan_experts(self, path: str, module: Any) -> None:
        inventory = self._inventory
        if inventory.peek(f"{path}.down_proj") and not mark_of(inventory, path):  # plain stacks
            return
        if not inventory.has_marks_within(path):
            # transformers stacks plain ones, but would not say which of them does not fit.
            def check(projection: str, n: int, k: int) -> Stored:
                self._drop_bias(projection, n)
                return inventory.check(f"{projection}.weight", FLOATS, (n, k))

            StoredExperts(path, module, check, self._is_stored)
            return
        if mark := mark_of(inventory, path):
            experts: Any = StoredStacks(path, module, inventory, self._form_of(path, mark))
        else:
            experts = StoredExperts(path, module, self._claim, self._is_stored)
        self._placeholders += [f"{path}.{name}" for name in names_of(module)]
        self._steps[path] = (experts.size, partial(experts.read, dtype=self._dtype))


def _unify_scales(siblings: list[PackedLinear]) -> None:
    """Projections share a launch, as `kgen init` expects, only if their scales have one dtype."""
    integers = [each for each in siblings if each.scheme.is_integer]
    if len({each.scales.dtype for each in integers}) > 1:
        for each in integers:
            each.scales = each.scales.float()
