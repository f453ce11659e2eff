"""The docs' table of models, from the built-in architectures. Run this file to write it again."""

import importlib
import re
from pathlib import Path
from types import ModuleType

from kgen.patcher.decoder import Decoder
from kgen.patcher.ffn.dense import GatedMlp
from kgen.patcher.ffn.experts import Experts
from kgen.patcher.ffn.ungated import Mlp
from kgen.patcher.mixers.attention import Attention
from kgen.patcher.mixers.delta_net import GatedDeltaNet
from kgen.patcher.mixers.latent_attention import LatentAttention
from kgen.patcher.mixers.mamba import Mamba2
from kgen.patcher.mixers.short_conv import ShortConv
from kgen.runtime import features

PAGE = Path(__file__).parents[2] / "docs/generate.md"
_HEAD = "| Models | `model_type` | Their layers have |\n|---|---|---|\n"
_PARTS = {
    Attention: "attention",
    LatentAttention: "latent attention",
    GatedDeltaNet: "delta net",
    Mamba2: "Mamba-2",
    ShortConv: "short convolution",
    GatedMlp: "MLP",
    Mlp: "MLP",
    Experts: "experts",
}


def renewed(page: str) -> str:
    table = _HEAD + "".join(map(_row, features.described(None).values()))
    page, count = re.subn(r"^\| Models \|.*\n(\|.*\n)+", lambda _: table, page, flags=re.MULTILINE)
    if count != 1:
        raise ValueError(f"{PAGE} needs one table whose first column is Models")
    return page


def _row(file: ModuleType) -> str:
    modeling = importlib.import_module(file.MODULE)
    decoders = (name for name, part in file.PARTS.items() if isinstance(part, Decoder))
    types = sorted({f"`{getattr(modeling, name).config_class.model_type}`" for name in decoders})
    kinds = {next((k for k in type(p).__mro__ if k in _PARTS), None) for p in file.PARTS.values()}
    parts = ", ".join(name for kind, name in _PARTS.items() if kind in kinds)
    summary = file.__doc__.partition("\n")[0].removesuffix(".")
    return f"| {summary} | {', '.join(types)} | {parts or 'those of its language model'} |\n"


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
