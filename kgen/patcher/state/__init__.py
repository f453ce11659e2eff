"""What a mixer remembers of earlier tokens."""

import torch


class State:
    """Of one layer, in tensors that stay where they are, since a CUDA graph reads them.

    A step may run before it is known to be needed. Its token counts only once the engine's length
    includes it, so a state must be able to give what it held one token earlier.
    """

    tensors: tuple[torch.Tensor, ...]
