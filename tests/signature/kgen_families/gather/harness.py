import torch

from kgen.kit.derived import SignatureHarness


class GatherHarness(SignatureHarness):
    axes = ("batch", "tokens")
    bench_sizes = sample_sizes = ((1, 1), (3, 5), (8, 64))

    def run(self, table, scales, ids, residual, seen):
        shifts = torch.arange(0, 32, 4, device=table.device)
        rows = (table[..., None] >> shifts & 15).flatten(1) * scales.to(residual.dtype)[:, None]
        seen[1:] += ids.shape[1]
        return residual + rows[ids.long()]

    def square(self, x, weights, factor):
        return factor * x * x * weights["scale"] + weights["shift"]
