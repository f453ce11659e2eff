"""The kinds of layer in a quantized model, from its config and the names of its tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kgen.kit.errors import KgenError
from kgen.models.config import Model
from kgen.patcher import plan
from kgen.patcher.quantized.packing import Packing
from kgen.patcher.quantized.stacking import Weights

PackingOf = Callable[[str], Packing | None]  # from a module's path


def head(model: Model) -> Packing | None:
    return model.scheme.packing_of("lm_head") if model.scheme else None


def kinds(model: Model, plain: plan.Layer) -> dict[str, plan.Layer]:
    """Each way that such a layer is packed, by a remark that tells it from the first."""
    if model.scheme is None:
        return {"": plain}
    found: dict[str, plan.Layer] = {}
    for index in range(model.options.num_hidden_layers):
        if (layer := _packed(model, plain, index)) not in found.values():
            found[f", as in layer {index}" if found else ""] = layer
    return found


def with_own_orders(layer: plan.Layer) -> Iterator[plan.Layer]:
    """Only the tensors show whether the projections of one input share their order."""
    unlike = {
        stack: weights._replace(are_alike=False)
        for stack, weights in layer.packed.items()
        if len(weights.packings) > 1 and any(each and each.act_order for each in weights.packings)
    }
    if unlike:
        yield replace(layer, packed={**layer.packed, **unlike})


def of_experts(path: str, count: int, packing_of: PackingOf) -> tuple[Packing, Packing] | None:
    """Those that `load` gives a layer's gate_up and down, unless they are plain."""
    projections = ("gate_proj", "up_proj", "down_proj")
    paths = (f"{path}.{expert}.{name}" for expert in range(count) for name in projections)
    try:
        return plan.stacked_packings({each: packing_of(each) for each in paths})
    except ValueError as error:
        raise KgenError(str(error)) from None


def _packed(model: Model, plain: plan.Layer, index: int) -> plan.Layer:
    def packing_of(path: str) -> Packing | None:
        return (
            model.scheme.packing_of(f"{model.prefix}.layers.{index}.{path}")
            if model.scheme
            else None
        )

    architecture, experts = plain.architecture, plain.experts
    paths = {"qkv": [f"self_attn.{name}" for name in architecture.qkv], "o": ["self_attn.o_proj"]}
    if plain.intermediate:
        mlp = "mlp.shared_expert" if experts else "mlp"
        paths["gate_up"] = [f"{mlp}.{name}" for name in architecture.gate_up]
        paths["down"] = [f"{mlp}.down_proj"]
    stacks = {stack: Weights(tuple(map(packing_of, each))) for stack, each in paths.items()}
    return replace(
        plain,
        packed={stack: weights for stack, weights in stacks.items() if any(weights.packings)},
        experts=experts and experts.packed_as(of_experts("mlp.experts", experts.count, packing_of)),
    )
