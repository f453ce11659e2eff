"""The classes that all architectures take from torch and transformers."""

from ..ffn.dense import Activation
from ..layer import Dropout
from ..linear import Linear

MODULE = "transformers.activations"
PARTS = {
    "torch.nn.modules.linear.Linear": Linear(),
    "torch.nn.modules.dropout.Dropout": Dropout(),
    "torch.nn.modules.activation.SiLU": Activation("silu"),
    "SiLUActivation": Activation("silu"),
    "GELUActivation": Activation("gelu"),
    "GELUTanh": Activation("gelu_tanh"),
    "ReLUSquaredActivation": Activation("relu2"),
    "NewGELUActivation": Activation("gelu_tanh"),
}
