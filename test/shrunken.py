"""A tiny random model of any causal architecture in the installed ``transformers``.

Each kind of layer in the architecture's default config is present. Windows, chunks and top-k are shorter than the
tests' rows, and no weight is left at a value that would hide its omission.
"""

import dataclasses

import pytest
import torch
import transformers
from tiny import VOCABULARY
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Draft heads, which read another model's states; models of audio codes; and one with no gradient in eval mode.
_LEFT_OUT = {"gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody", "reformer"}
ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - _LEFT_OUT)

# Config fields, by the value that they get where the architecture gives them a number.
_FIELDS = {
    1: """first_k_dense_replace num_dense_layers n_shared_experts num_shared_experts moe_num_shared_experts
        topk_group n_dense_first_layers attn_layer_offset index_num_sink_tokens index_local_blocks""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_query_groups kv_n_heads linear_num_key_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k n_group num_expert_group n_groups o_groups
        index_num_heads indexer_compress_ratio index_compression index_block_size index_topk_blocks
        index_num_local_tokens hc_count hc_mult altup_num_inputs heads_per_ngram attn_layer_period layer_group_size
        sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers no_rope_layer_interval
        max_window_layers n_layers_per_attn_res_block num_layers_per_stack split_ngram_parts""",
    4: """num_hidden_layers n_layer n_layers num_layers num_blocks encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads index_topk indexer_budget zero_expert_num state_size ssm_state_size
        mamba_d_state chunk_size mamba_chunk_size d_rel adapter_rank laurel_rank gated_norm_rank loop_gate_rank
        time_step_rank mamba_dt_rank floor_scale log_scaling_n_floor""",
    5: """sliding_window sliding_window_size window_size attention_window_size keep_window_size rel_extent""",
    6: "attention_chunk_size local_attention",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim mamba_n_heads
        mamba_num_heads mamba_d_head mamba_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        hc_lowrank hidden_size_per_layer_input index_pool_size o_lora_rank router_hidden_size d_head dim_head
        attention_head_size make_ngram_vocab_size_divisible_by block_multiple_of ffn_round_up_to_multiple_of
        qk_nope_head_dim v_head_dim index_n_heads indexer_n_heads""",
    16: """head_dim swa_head_dim qk_head_dim kv_channels index_head_dim indexer_head_dim kv_lora_rank q_lora_rank
        query_pre_attn_scalar moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size
        dim_model_base pronunciation_embed_dim shape_embed_dim""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width hidden_size_global adapter_input_size adapter_in_dim adapter_out_dim""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_inner dff dim_ff
        feed_forward_size""",
    64: "mamba_d_ssm",
    97: "ngram_vocab_size_base",
    VOCABULARY: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    2048: "max_position_embeddings n_positions max_seq_len",
}
_SIZES = {name: size for size, names in _FIELDS.items() for name in names.split()}
_TOWER = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": 32, "position_embedding_size": 16}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_QWEN = {"rope_parameters": _MROPE | {"mrope_interleaved": True}}
_INDEXER = {name: _SIZES[name] for name in _SIZES if name.startswith("indexer_")} | {"indexer_kv_heads": 1}

# What the defaults leave out, or what must agree with another field. A wrapper's text model is listed by its own name.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 97},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": dict.fromkeys(["sliding_attention", "full_attention"], _MROPE),
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"sliding_window": 5, "per_layer_config": {}, "head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4,
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "helium": {"head_dim": 8},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 16},
    "qwen3_5_moe_text": _QWEN,
    "qwen3_5_text": _QWEN,
    "qwen4_exp_text": _QWEN | _INDEXER | {"ple_layer_ids": [1]},
    "qwen4_moe_text": _QWEN | {"ple_layer_ids": [1]},
    "qwen4_text": _QWEN,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunken_config(kind, **settings):
    """``settings`` replace fields of the text model's config."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunken_fields(default, settings))


def _shrunken_fields(default, settings):
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    names = set(declared)
    given = {name: value for name, value in vars(default).items() if name in names}
    fields = {name: _SIZES[name] for name in names & _SIZES.keys() if type(declared[name]) is int}
    fields |= dict.fromkeys(names & {"num_key_value_heads"}, 2)
    if "kv_lora_rank" in fields:
        fields |= {name: value for name, value in _LATENT.items() if name in names}
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := list(dict.fromkeys(given.get(name) or ())):
            fields[name] = (kinds * 4)[:4]
    for name, value in given.items():
        if name in ("pad_token_id", "bos_token_id", "decoder_start_token_id") and value is not None:
            fields[name] = 0
        elif isinstance(value, transformers.PreTrainedConfig):
            inner = settings if name == "text_config" else {k: v for k, v in _TOWER.items() if hasattr(value, k)}
            fields[name] = type(value)(**_shrunken_fields(value, inner))
    fields |= {name: value for name, value in {"eos_token_id": 0, "is_decoder": True}.items() if name in names}
    return fields | _OWN.get(default.model_type, {}) | ({} if "text_config" in fields else settings)


@torch.no_grad()
def shrunken_model(kind, seed=0, **settings):
    """In eval mode, with eager attention and eager experts: the oracle runs the architecture's own code."""
    if kind == "gemma3n":
        pytest.importorskip("timm")
    torch.manual_seed(seed)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(
        shrunken_config(kind, **settings), dtype=torch.float32, **eager
    )
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # A slow decay, so that a state holds the whole row.
            weight.normal_(-1.0, 0.3)
        elif weight.squeeze().ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.1)
        elif name.endswith("tid2eid"):  # Experts that are looked up by token.
            buffer.copy_(torch.rand(len(buffer), _SIZES["n_routed_experts"]).topk(buffer.shape[1]).indices)
    return model.eval()
