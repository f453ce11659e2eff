"""Nemotron-H and Nemotron 3, in which a layer is only Mamba-2, attention, an MLP or a mixture."""

import copy
from typing import Any

from .. import probes
from ..decoder import Decoder
from ..ffn.experts import Experts
from ..ffn.latent_experts import LatentMixture
from ..ffn.router import TopKRouter
from ..ffn.ungated import Mlp
from ..layer import Branch
from ..mixers.attention import Attention
from ..mixers.mamba import Mamba2
from ..norm import RMSNorm
from ..single import SingleBranchLayer


class NemotronNorm(RMSNorm):
    def probe(self, module: Any) -> None:
        """Older releases also round before the weight, where the kernels stay exact."""
        try:
            super().probe(module)
        except probes.MismatchError:
            older = copy.copy(self)
            older.rounds_last = False
            RMSNorm.probe(older, module)


BRANCH = Branch("mixer", before="norm")
MODULE = "transformers.models.nemotron_h.modeling_nemotron_h"
PARTS = {
    "NemotronHRMSNorm": NemotronNorm(rounds_last=True),
    "NemotronHAttention": Attention(is_positioned=lambda module: False),
    "NemotronHMamba2Mixer": Mamba2(),
    "NemotronHMLP": Mlp(),
    "NemotronHTopkRouter": TopKRouter(),
    "NemotronHExperts": Experts(),
    "NemotronHMoE": LatentMixture(),
    "NemotronHBlock": SingleBranchLayer(BRANCH, BRANCH),
    "NemotronHForCausalLM": Decoder(embedding="embeddings", final_norm="norm_f"),
}
