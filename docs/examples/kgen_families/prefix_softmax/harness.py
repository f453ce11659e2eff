"""prefix_softmax in torch. Autograd on this definition gives the gradients to expect."""

import torch.nn.functional as F

from kgen.kit.derived import SignatureHarness
from kgen.kit.tensors import widen


class PrefixSoftmaxHarness(SignatureHarness):
    def run(self, x, length):
        prefix = widen(x)[..., :length].softmax(dim=-1)
        return F.pad(prefix, (0, x.shape[-1] - length)).to(x.dtype)

    def largest(self, x):
        return x.amax(dim=-1)
