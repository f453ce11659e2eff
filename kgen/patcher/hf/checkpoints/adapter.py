"""A peft adapter that is stored with a checkpoint, which `from_pretrained` would load too."""

from collections.abc import Sequence
from typing import Any

from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from .errors import CheckpointError
from .keys import Keys
from .repository import ADAPTER_CONFIG, Repository

_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to start a LoRA


def check(repository: Repository, is_quantized: bool) -> bool:
    """Whether there is one."""
    if (table := repository.table(ADAPTER_CONFIG)) is None:
        return False
    if not is_peft_available():
        raise CheckpointError(f"has an adapter in {ADAPTER_CONFIG}, which needs peft; install it")
    if repository.find(ADAPTER_SAFE_WEIGHTS_NAME) is None:
        raise CheckpointError(
            f"has {ADAPTER_CONFIG} but no {ADAPTER_SAFE_WEIGHTS_NAME}, and kgen loads no pickle"
        )
    if is_quantized:  # the others read or change the weights beneath them
        keys = Keys(table, ADAPTER_CONFIG)
        keys.choice("peft_type", ["lora"])
        keys.choice("init_lora_weights", _KEEP_THE_BASE, True)
        for name in ("use_dora", "layer_replication"):
            if keys.get(name):
                keys.refuse(name, "that needs plain weights")
    return True


def attach(model: Any, repository: Repository, packed: Sequence[str]) -> None:
    """`packed` are the paths of the modules whose weights are yet to be put in."""
    from peft.tuners import lora

    before = {path: model.get_submodule(path) for path in packed}
    try:
        report = model.load_adapter(str(repository.folder))
    except Exception as error:
        raise CheckpointError(f"the adapter of {ADAPTER_CONFIG} does not fit: {error}") from error
    for name in sorted(report.missing_keys):
        raise CheckpointError(f"{ADAPTER_SAFE_WEIGHTS_NAME} lacks {name}")
    for name in sorted(report.unexpected_keys):
        raise CheckpointError(f"{name} in {ADAPTER_SAFE_WEIGHTS_NAME} has no place in the model")
    for path, module in before.items():
        now = model.get_submodule(path)
        if now is not module and (type(now) is not lora.Linear or now.lora_variant):
            raise CheckpointError(
                f"{ADAPTER_CONFIG} needs the weight of {path}, which stays packed; "
                "a packed linear layer takes only a plain LoRA"
            )
