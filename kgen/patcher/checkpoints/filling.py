"""Gives a model on the meta device its weights. None is read before all are known to fit."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from ..architectures import identify
from ..quantized import layout
from ..quantized.modules import PackedLinear
from .errors import CheckpointError
from .experts import StoredExperts
from .files import Stored
from .formats import StoredWeight, mark_of
from .inventory import FLOATS, Inventory
from .scheme import Scheme

_Weight = Stored | StoredWeight


class Filling:
    def __init__(
        self, model: Any, tensors: Mapping[str, Stored], scheme: Scheme | None, device: torch.device
    ) -> None:
        self._model, self._scheme, self._device, self._dtype = model, scheme, device, model.dtype
        self._inventory = Inventory(tensors, model)
        self._steps: list[tuple[int, Callable[[], None]]] = []  # with the weights that each reads
        self._plain = model.state_dict(keep_vars=True)  # all that no step fills yet

        for path, module in model.named_modules():
            if identify(module)[1] == "Experts":
                self._plan_experts(path, module)
            elif f"{path}.weight" in self._plain and mark_of(self._inventory, path):
                self._plan_quantized(path, module)
        tied = defaultdict(list)
        for name, tensor in self._plain.items():
            tied[id(tensor)].append(name)
        for names in tied.values():
            self._plan_plain(names)
        self._inventory.require_all_claimed()

    def run(self) -> None:
        self._compute_buffers()
        total = sum(size for size, _ in self._steps)
        with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True) as progress:
            for size, step in self._steps:
                step()
                progress.update(size)

    def _compute_buffers(self) -> None:
        """Those that no checkpoint holds, like RoPE's frequencies, as transformers does."""
        saved = self._model.state_dict().keys()
        buffers = self._model.named_buffers(remove_duplicate=False)
        names = [name for name, _ in buffers if name not in saved]
        for name in names:
            self._set([name], torch.empty_like(self._model.get_buffer(name), device="cpu"))
        self._model.initialize_weights()
        for name in names:
            self._set([name], self._model.get_buffer(name).to(self._device))

    def _set(self, names: Sequence[str], tensor: torch.Tensor) -> None:
        for name in names:
            path, _, attribute = name.rpartition(".")
            module = self._model.get_submodule(path)
            if attribute in module._parameters and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, getattr(module, attribute).requires_grad)
            setattr(module, attribute, tensor)

    def _plan_plain(self, names: Sequence[str]) -> None:
        """Several names are tied, and any of them may be stored."""
        like, inventory = self._plain[names[0]], self._inventory
        dtypes = [*FLOATS, "F64"] if like.is_floating_point() else ["I64", "I32", "BOOL", "U8"]
        present = [name for name in names if inventory.peek(name)] or names[:1]
        first, *others = (inventory.claim(name, dtypes, like.shape) for name in present)

        def fill() -> None:
            self._set(names, self._move(first, like.dtype))
            for name, other in zip(present[1:], others, strict=True):
                if not torch.equal(other.read(), first.read()):  # then transformers unties them too
                    self._set([name], self._move(other, like.dtype))

        self._steps.append((like.numel(), fill))

    def _move(self, stored: Stored, dtype: torch.dtype) -> torch.Tensor:
        """Converted first, so that the device never holds it twice."""
        return stored.read().to(dtype).to(self._device, copy=True)

    def _claim(self, path: str, n: int, k: int) -> _Weight:
        if (mark := mark_of(self._inventory, path)) is None:
            return self._inventory.claim(f"{path}.weight", FLOATS, (n, k))
        form = self._scheme and self._scheme.form_of(path, mark.name.rpartition(".")[0])
        if not form:
            raise CheckpointError(f"{mark} is quantized, but config.json does not say how")
        return StoredWeight(self._inventory, path, form, n, k)

    def _is_stored(self, weight: str) -> bool:
        inventory = self._inventory
        return bool(inventory.peek(weight) or mark_of(inventory, weight.rpartition(".")[0]))

    def _drop_bias(self, path: str, n: int) -> None:
        """Some packers write zeros where a model has none."""
        if f"{path}.bias" not in self._plain and self._inventory.peek(f"{path}.bias"):
            bias = self._inventory.claim(f"{path}.bias", FLOATS, (n,))
            if bias.read().any():
                raise CheckpointError(f"{bias} has no place in the model of config.json")

    def _plan_quantized(self, path: str, module: Any) -> None:
        """Embeddings and routers have no packed form, so they are expanded."""
        is_router = identify(module)[1] == "TopKRouter" or path.endswith(".shared_expert_gate")
        expands = is_router or isinstance(module, nn.Embedding)
        if not expands and type(module) is not nn.Linear:
            raise CheckpointError(f"{path} is a quantized {type(module).__name__}, not a Linear")
        n, k = self._plain.pop(f"{path}.weight").shape
        tied = [name for name, tensor in self._plain.items() if expands and tensor is module.weight]
        names = [f"{path}.weight", *(name for name in tied if not self._is_stored(name))]
        for name in names[1:]:
            del self._plain[name]
        weight = self._claim(path, n, k)
        assert isinstance(weight, StoredWeight)
        self._drop_bias(path, n)

        def fill() -> None:
            packing, tensors = weight.form.packing, weight.read(self._device, self._dtype)
            if expands:
                self._set(names, layout.dequantize(packing, *tensors, self._dtype))
            else:
                packed = PackedLinear(packing, *tensors, self._dtype, bias=module.bias)
                self._model.set_submodule(path, packed)

        self._steps.append((n * k, fill))

    def _plan_experts(self, path: str, module: Any) -> None:
        if self._inventory.peek(f"{path}.down_proj"):  # stacked already
            return
        del self._plain[f"{path}.gate_up_proj"], self._plain[f"{path}.down_proj"]

        def claim(projection: str, n: int, k: int) -> _Weight:
            weight = self._claim(projection, n, k)
            self._drop_bias(projection, n)
            return weight

        experts = StoredExperts(path, module, claim, self._is_stored)

        def fill() -> None:
            self._model.set_submodule(path, experts.read(self._device, self._dtype))

        self._steps.append((experts.size, fill))
