"""Any architecture at a tiny size: its default config, with each size replaced by the rule for its name."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

VOCABULARY = 256
FIRST_SPARE_ID = 200  # From here on, the tokenizer has no tokens, and the configs' special ids are moved there.
MASK_ID = 9
WINDOW = 16  # Of attention. The examples are several times as long.
MOST_LAYERS = 8

# The first pattern that matches all of a name gives its size. Only larger sizes are replaced.
_SIZES = {
    r"(type|n?gram|audio|char|t2u|unit\w*|entity|shape|pronunciation)_vocab_size(_base)?|\w*group_vocab": 32,
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*max_\w*position\w*|max_seq_len|n_positions|n_ctx|context_length": 256,
    r"\w*window(_size|_len)?|attention_chunk_size|floor_scale|local_attention|local_radius|\w*_n_floor": WINDOW,
    r"index_topk|indexer_budget|rel_extent|\w*chunk_(size|length)|\w*(?<!num_)block_size": WINDOW,
    r"\w*experts_per_tok\w*|moe_(top)?k|top_k_experts|n_group|\w*shared_experts?": 2,
    r"topk_group": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*(key_value|kv|num_key)_heads|num_query_groups|n_groups": 2,
    r"\w*heads?": 4,
    r"rotary_dim|\w*qk_(rope|nope)_head_dim": 8,
    r"\w*head_?dim|d_head|dim_head|d_kv|kv_channels|\w*head_size|\w*d_head": 16,
    r"\w*(state_size|d_state|rank|per_layer_input)": 8,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|dim_ff|d_inner|feed_forward_size": 48,
    r"\w*(hidden_size\w*|hidden_dim|embed\w*_(dim|size)|emb_(dim|size))|d_model|n_embd|dim|lru_width|d_latents": 64,
    r"\w*(input|output|in|out)_dim|\w*channels?|codebook_(size|dim)|\w*bottleneck_size|num_filters": 64,
    r"\w+_layers|n_layer|depth|num_blocks|num_layers_per_stack|num_self_attends_per_block": 2,
}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_NO_LAYER_COUNTS = re.compile(r"every|interval|freq|period")
_RATES = re.compile(r"(drop(out)?|dropout_(rate|prob|p)|drop_path_rate|jitter_noise)$")
_MIXED = ["linear_attention", "full_attention"]
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16}
_FULL_ATTENTION = {"attention_type": "original_full"}

# What the rules get wrong, and what published models have and the default config lacks.
_SETTINGS: dict[str, dict] = {
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "big_bird": _FULL_ATTENTION,
    "bigbird_pegasus": _FULL_ATTENTION,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "encoder-decoder": {"decoder_start_token_id": 2, "pad_token_id": 0},
    "esm": {"pad_token_id": 1, "position_embedding_type": "rotary", "token_dropout": True},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA_2 | {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}
# Sizes that some configs leave open, though their models need them.
_NEEDED = (
    "vocab_size",
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)


def tiny_config(model_type: str, *, as_decoder: bool = False) -> PreTrainedConfig:
    """`as_decoder` makes a causal model of one that can also be an encoder, as BERT can."""
    config = _shrunk(CONFIG_MAPPING[model_type]())
    for switch in ("is_decoder", "causal") if as_decoder else ():
        if getattr(config, switch, None) is False:
            setattr(config, switch, True)
    if config.is_encoder_decoder and not config.sub_configs and not hasattr(config, "decoder_start_token_id"):
        config.decoder_start_token_id = 0  # Published T5 models state it.
    return config


def _shrunk(default: PreTrainedConfig, *, is_tower: bool = False) -> PreTrainedConfig:
    """Entries that have no default are left to follow from the others, unless they then come out large."""
    fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in fields}
    settings = {name: _smaller(name, value) for name, value in values.items() if fields[name] is not None}
    settings = {name: value for name, value in settings.items() if value != values[name]}
    settings |= _special_ids(values)
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, is_tower=is_tower or not re.search("text|decoder|encoder$", name)).to_dict()
    settings |= _sections_of_rotation(default, values)
    settings |= _fewer_layers(values, most=2 if is_tower else MOST_LAYERS)
    settings |= {name: type(value)(0) for name, value in values.items() if _is_rate(name, value)}
    settings |= {name: _smaller(name, 10**6) for name in _NEEDED if name in values and values[name] is None}
    if "vocab_size" in values:
        settings["vocab_size"] = VOCABULARY
    if values.get("kv_lora_rank") and "num_key_value_heads" in values:  # Latent attention has keys for every head.
        settings["num_key_value_heads"] = 4
    own_settings = _SETTINGS.get(default.model_type, {})
    derived = vars(type(default)(**copy.deepcopy(settings | own_settings)))
    for name in values.keys() - settings.keys():
        is_constant = derived.get(name) == values[name]
        if is_constant and _smaller(name, values[name]) != values[name]:
            settings[name] = _smaller(name, values[name])
    return type(default)(**copy.deepcopy(settings | own_settings))


def _is_rate(name: str, value: object) -> bool:
    """Return whether it makes training draw at random, so that no two steps would be equal."""
    return type(value) is float and bool(_RATES.search(name))


def _smaller(name: str, value: object) -> object:
    if type(value) is not int or _NO_LAYER_COUNTS.search(name):
        return value
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    return min(size, value)


def _special_ids(values: dict) -> dict:
    """Return the ids of the special tokens. Any that lay outside the vocabulary, or among its words, is moved."""
    moved: dict[int, int] = {}

    def move(token_id: int) -> int:
        return token_id if token_id < MASK_ID else moved.setdefault(token_id, FIRST_SPARE_ID + len(moved))

    ids = {}
    for name, value in values.items():
        if re.search(r"token_(id|index)$", name) and value is not None:
            ids[name] = move(value) if isinstance(value, int) else [move(each) for each in value]
    return ids | ({"mask_token_id": MASK_ID} if "mask_token_id" in values else {})


def _sections_of_rotation(default: PreTrainedConfig, values: dict) -> dict:
    """Return how the tiny heads' frequencies are shared among time, height and width, for a model that may see."""
    rope = values.get("rope_parameters") or {}
    if "rope_theta" not in rope or "mrope_section" not in default.ignore_keys_at_rope_validation:
        return {}
    frequencies = 4 if "qk_rope_head_dim" in values else int(8 * rope.get("partial_rotary_factor", 1))
    third = frequencies // 3
    return {"rope_parameters": rope | {"mrope_section": [third, third, frequencies - 2 * third]}}


def _fewer_layers(values: dict, most: int) -> dict:
    """Return the first layers, as few as have one of each kind, and two at least."""
    key = next((name for name in _LAYER_COUNTS if type(values.get(name)) is int), None)
    if key is None:
        return {}
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    by_layer = {name: value for name, value in lists.items() if len(value) == values[key] > 2}
    kinds = [value for value in by_layer.values() if len(set(map(str, value))) <= 4]
    count = min(most, max([2, *(value.index(kind) + 1 for value in kinds for kind in value)]))
    return {key: count} | {name: [_smaller(name, each) for each in value[:count]] for name, value in by_layer.items()}


def tiny_model(auto_class: type, config: PreTrainedConfig) -> PreTrainedModel:
    """Return the model with noise on all its weights, so that no gate is shut, and attention is far from even."""
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if size > 20e6:
        raise ValueError(f"it still has {size / 1e6:,.0f} million weights")
    transformers.set_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight += 0.05 * torch.randn_like(weight)
    return model
