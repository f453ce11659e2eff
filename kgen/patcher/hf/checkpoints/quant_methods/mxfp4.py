"""gpt-oss's own, which quantizes nothing but the experts."""

import re

from ....quantized.scheme import FP4_GROUPS, Scheme
from ..keys import Keys
from ..quant_config import Form, QuantConfig
from . import common


def read(keys: Keys) -> QuantConfig:
    left_out = common.parts(keys, "modules_to_not_convert")
    keys.require_all_read(["dequantize"])
    form = Form("nibbles", Scheme("mxfp4", FP4_GROUPS["mxfp4"]))
    return QuantConfig([(re.compile(r".*\.experts(\.|$)"), form)], left_out)
