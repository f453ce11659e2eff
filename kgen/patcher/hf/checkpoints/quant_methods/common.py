"""What several makers write alike."""

import re
from collections.abc import Callable, Iterable

from ....quantized.scheme import GROUP_SIZES
from ..keys import Keys
from ..quant_config import ANY, HEAD, Form, QuantConfig

GROUPS = tuple(filter(None, GROUP_SIZES))
_BLOCKS = [[2**power, columns] for power in range(9) for columns in GROUPS]

# How the weights were found, and which kernels their maker would run: none of it changes them.
_AUTO_GPTQ = (
    """damp_percent true_sequential static_groups model_name_or_path model_file_base_name"""
)
_GPTQ_MODEL = """meta method damp_auto_increment act_group_aware hyb_act mse gptaq v2 v2_alpha
    hessian fallback pack_impl"""
_TRANSFORMERS = """tokenizer dataset batch_size pad_token_id model_seqlen max_input_length backend
    module_name_preceding_first_block cache_block_outputs use_cuda_fp16 use_exllama disable_exllama
    exllama_config do_fuse fuse_max_seq_len modules_to_fuse dequantize"""
_AUTO_ROUND = """autoround_version provider amp iters lr minmax_lr nsamples seqlen train_bs
    scale_dtype enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage
    gradient_accumulate_steps quant_block_list to_quant_block_names supported_types
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity"""
# The inputs are scaled as they come, or stay in 16 bits.
_ACTIVATIONS = """act_bits act_data_type act_group_size act_sym act_dynamic"""
IDLE = frozenset(
    " ".join([_AUTO_GPTQ, _GPTQ_MODEL, _TRANSFORMERS, _AUTO_ROUND, _ACTIVATIONS]).split()
)


def group_size(keys: Keys) -> int:
    """As `Scheme` has it, with 0 for a whole row."""
    return int(max(keys.choice("group_size", (-1, *GROUPS), 128), 0))


def block(keys: Keys, name: str) -> tuple[int, int]:
    if keys.get(name) not in _BLOCKS:
        keys.refuse(name, "needs powers of two: up to 256 rows, and 32 to 1024 columns")
    rows, columns = keys.get(name)
    return int(rows), int(columns)


def parts(keys: Keys, *names: str) -> list[re.Pattern[str]]:
    """From lists of whole parts of modules' names, which transformers takes for expressions."""
    return [_part(text) for name in names for text in keys.texts(name)]


def _part(text: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({text})((?<=\.)|\.|$)")
    except re.error:  # a shell's wildcard in front
        return _part(re.escape(text).replace(r"\*", ".*"))


def blocks(keys: Keys) -> list[str]:
    """Expressions for the stacks of layers outside which nothing is quantized."""
    named = keys.get("block_name_to_quantize", "")
    texts = named.split(",") if isinstance(named, str) else _flat(keys, "block_name_to_quantize")
    return [re.escape(text.strip()) for text in texts if text.strip()]


def _flat(keys: Keys, name: str) -> list[str]:
    """Of a list of names, or of lists of them."""
    value = keys.get(name, [])
    rows = [r if isinstance(r, list) else [r] for r in value] if isinstance(value, list) else None
    if rows is None or not all(isinstance(each, str) for row in rows for each in row):
        keys.refuse(name, "needs to be a list of names")
    return [each for row in rows for each in row]


def any_of(expressions: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{each})" for each in expressions))


def dynamic_scheme(
    keys: Keys, form_of: Callable[[Keys], Form], skips_head: bool = True
) -> QuantConfig:
    """With GPTQModel's overrides for single modules, and transformers' lists of modules."""
    form, rules, dynamic = form_of(keys), [], keys.table("dynamic")
    left_out = parts(keys, "modules_to_not_convert", "ignored_layers")
    left_out += [] if keys.flag("lm_head", not skips_head) else [HEAD]
    for name in dynamic.values:
        pattern = keys.pattern("dynamic", name.removeprefix("+:").removeprefix("-:"))
        if name.startswith("-:"):
            left_out.append(pattern)
        else:
            own = dynamic.table(name).with_defaults(keys)
            rules.append((pattern, form_of(own)))
            own.require_all_read(IDLE)
    inner = [rf"(.*\.)?{re.escape(n)}$" for n in _flat(keys, "modules_in_block_to_quantize")]
    required = [any_of([*each, HEAD.pattern]) for each in (blocks(keys), inner) if each]
    keys.require_all_read(IDLE)
    return QuantConfig([*rules, (ANY, form)], left_out, required)
