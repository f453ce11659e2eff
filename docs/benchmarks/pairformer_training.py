"""The Pairformer's figures in ../training.md. It needs what pairformer.py does."""

import copy
import sys
from functools import partial

import torch
import torch.nn.functional as F
from boltz.model.layers.pairformer import PairformerNoSeqLayer
from pairformer import DIM, inputs, random_layer
from torch import nn
from training_tools import compare, compare_curves, gradients

import kgen


def modules():
    layer = random_layer().bfloat16().train()
    patched = copy.deepcopy(layer)
    kgen.patch(patched, training=True, strict=True)
    for name in ("tri_mul_out", "tri_att_start", "transition_z"):
        for n in (384, 1024):
            z, mask = inputs(n, torch.bfloat16)
            options = {} if name == "transition_z" else {"mask": mask.to(z), "use_kernels": True}
            steps, incoming = {}, torch.randn_like(z.requires_grad_())
            for contender, owner in {"cuEquivariance": layer, "kgen": patched}.items():
                module = getattr(owner, name)
                forward = partial(module, z, **options)
                steps[contender] = partial(gradients, forward, [z, *module.parameters()], incoming)
            compare(f"{name}, N = {n}", steps, rounds=7)


class Distogram(nn.Module):
    """Two layers that fill in the binned distances of a point cloud, of which most are hidden."""

    bins = 16

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(self.bins + 1, DIM), nn.Linear(DIM, self.bins)
        self.layers = nn.ModuleList(PairformerNoSeqLayer(DIM) for _ in range(2))

    def forward(self, shown):
        z, mask = self.embedding(shown), torch.ones_like(shown, dtype=torch.float32)
        for layer in self.layers:
            z = layer(z, mask)
        return self.head(z)


def curves(n=48):
    def loss_of(model, generator):
        points = torch.randn(2, n, 3, generator=generator)
        bins = (torch.cdist(points, points) * 3).long().clamp_max(model.bins - 1)
        shown = bins.where(torch.rand(bins.shape, generator=generator) < 0.3, model.bins)
        return F.cross_entropy(model(shown.cuda()).flatten(0, -2), bins.cuda().flatten())

    torch.manual_seed(0)
    compare_curves("Two Pairformer layers", Distogram().cuda(), loss_of, autocast=True, steps=200)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("modules", "curves"):
        {"modules": modules, "curves": curves}[part]()
