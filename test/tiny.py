"""Tiny random models of real architectures, a tokenizer for them, and oracles on plain ``transformers``."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlkit.data import from_rows
from rlkit.models import Policy

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
VOCABULARY = 264

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large, so that attention and logits are far from uniform
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAST = {
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.3},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 4},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    "gemma3_text": {**_MIXED, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "phi3": {"resid_pdrop": 0.3},
    "olmo2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "phi": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
    },
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
}
PLAIN = {
    "mamba": {"state_size": 4, "initializer_range": 0.1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "bloom": {},
}


def tiny_model(kind="llama", seed=0, auto=transformers.AutoModelForCausalLM, **settings):
    """With eager attention, which alone applies every architecture's soft-cap."""
    torch.manual_seed(seed)
    settings = _SHAPE | (FAST | PLAIN).get(kind, {}) | settings
    if kind in ("gpt2", "gpt_neox", "mamba", "bloom"):
        del settings["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases start at values that would hide their omission
                weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def tiny_tokenizer(chat_template=CHATML):
    """A token per byte and one merge, so that "ab" has two spellings. Pad equals EOS, as in SmolLM2."""
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], pad_token=SPECIAL[0], chat_template=chat_template
    )


def tiny_policy(kind="llama", seed=0, **settings):
    return Policy(tiny_model(kind, seed, **settings), tiny_tokenizer())


def ragged_batch(seed=0, groups=3, size=4, temperature=0.7):
    """Groups with a common system prompt, siblings that start alike, unsampled gaps, and a two-row episode."""
    rng = random.Random(seed)

    def draw(low, high):
        return [rng.randrange(VOCABULARY) for _ in range(rng.randint(low, high))]

    system, rows = draw(3, 6), []
    for group in range(groups):
        prompt, opening = system + draw(1, 6), draw(2, 2)
        for sample in range(size):
            reward = rng.random()
            for part in range(2 if sample == 0 else 1):
                completion = opening[: rng.randint(0, 2)] + draw(1, 9)
                sampled = [False] * len(prompt) + [rng.random() < 0.8 for _ in completion[1:]] + [True]
                tokens = {"id": prompt + completion, "sampled": sampled}
                ids = {"group": group, "episode": group * size + sample, "part": part}
                text = {"completion": f"text {len(rows)}", "stop_reason": "stop"}
                rows.append({"tokens": tokens, "reward": reward, "temperature": temperature, **ids, **text})
    return from_rows(rows)


def plain_log_probs(model, ids, temperature=1.0):
    """``[len(ids), vocabulary]``: the distribution after each token, from the unchanged model."""
    logits = model(input_ids=torch.as_tensor(ids, device=model.device)[None], use_cache=False).logits[0]
    return (logits.float() / temperature).log_softmax(-1)


def plain_scores(model, batch):
    """Log-probs and entropies ``[N, T]``, a row at a time."""
    sampled = batch["tokens", "sampled"].to(model.device)
    log_prob, entropy = torch.zeros(2, *sampled.shape, device=model.device).unbind()
    log_prob, entropy = log_prob.clone(), entropy.clone()
    for i, length in enumerate(batch["length"].tolist()):
        ids = batch["tokens", "id"][i, :length].to(model.device)
        full = plain_log_probs(model, ids, float(batch["temperature"][i]))[:-1]
        log_prob[i, 1:length] = full.gather(1, ids[1:, None])[:, 0]
        entropy[i, 1:length] = -(full.exp() * full).sum(1)
    return log_prob * sampled, entropy * sampled


def gradient(module, loss=None):
    """The gradient as one vector: of ``loss`` if given, else what the parameters hold."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    grads = (
        [weight.grad for weight in weights] if loss is None else torch.autograd.grad(loss, weights, allow_unused=True)
    )
    return torch.cat([(torch.zeros_like(w) if g is None else g).flatten() for w, g in zip(weights, grads, strict=True)])


def relative_error(got, expected):
    assert expected.norm() > 0
    return float((got - expected).norm() / expected.norm())
