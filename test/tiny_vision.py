"""Tiny random vision-language models with their real processors, batches with pictures, and oracles for them."""

import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from tiny import tiny_tokenizer

from rlkit.data import from_rows, row_media
from rlkit.models import Policy
from rlkit.models.multimodal import tower_weights
from rlkit.pictures import Picture

FAMILIES = ["idefics3", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "gemma3", "gemma4", "llava", "mistral3"]
VOCABULARY = 320
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "pad_token_id": 2,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}PICTURE{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(*special, **named):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([*special, *named.values()], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *tiles)
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4)
    parts = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER | {"image_size": 16}}
    return processor, "<image>", parts | {"scale_factor": 2, "pad_token_id": 2}


def _qwen(kind):
    start, end, image, video = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    tokenizer = _tokenizer(start, end, image, video)
    images = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    processor = (tf.Qwen2_5_VLProcessor if kind == "qwen2_5_vl" else tf.Qwen3VLProcessor)(images, tokenizer, None)
    tower = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
    text = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    if kind == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    elif kind == "qwen3_vl":
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        text |= {"num_hidden_layers": 3}
    else:
        tower |= {"num_position_embeddings": 16}
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    if kind.endswith("_moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    names = "vision_start_token_id", "vision_end_token_id", "video_token_id"
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids([start, end, video]), strict=True))
    return (
        processor,
        start + image + end,
        {"text_config": text, "vision_config": tower | {"out_hidden_size": 32}, **ids},
    )


def _gemma3():
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = tf.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    parts = {"text_config": _TEXT | _WINDOW, "vision_config": _TOWER | {"image_size": 24, "vision_use_head": False}}
    return (
        tf.Gemma3Processor(images, tokenizer, image_seq_length=9),
        "<start_of_image>",
        parts | {"mm_tokens_per_image": 9},
    )


def _gemma4():
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = _tokenizer("<|video|>", image_token="<|image|>", audio_token="<|audio|>", **marks)
    images = tf.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    processor = tf.Gemma4Processor(tf.Gemma4AudioFeatureExtractor(), images, tokenizer, None)
    text = _TEXT | _WINDOW | {"use_bidirectional_attention": "vision", "global_head_dim": 32}
    text |= {"num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY}
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 64}
    ids = {"video_token_id": processor.video_token_id, "audio_token_id": tokenizer.audio_token_id}
    return processor, "<|image|>", {"text_config": text, "vision_config": tower, **ids}


def _llava(kind="llava"):
    sizes = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    grids = {"image_grid_pinpoints": [[8, 16], [16, 8]]} if kind == "llava_next" else {}
    images = tf.LlavaNextImageProcessorPil(**sizes, **grids) if grids else tf.CLIPImageProcessorPil(**sizes)
    processor = (tf.LlavaNextProcessor if grids else tf.LlavaProcessor)(
        images, _tokenizer("<image>"), 4, "default", num_additional_image_tokens=1
    )
    tower = _TOWER | {"model_type": "clip_vision_model", "image_size": 8}
    return processor, "<image>", {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": tower, **grids}


class _PixtralStandIn(tf.ProcessorMixin):
    """For ``PixtralProcessor``, which needs torchvision."""

    image_token = "[IMG]"

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer)

    def __call__(self, text, images=None, return_tensors=None, **options):
        pixels = dict(self.image_processor(images[0], patch_size=8, return_tensors="pt")) if images else {}
        first, *rest = text[0].split("[IMG]")
        for (height, width), after in zip(pixels.get("image_sizes", ()), rest, strict=True):
            first += "[IMG_BREAK]".join(["[IMG]" * int(width // 8)] * int(height // 8)) + "[IMG_END]" + after
        return dict(self.tokenizer([first], return_tensors=return_tensors, **options)) | pixels


def _mistral3():
    images = tf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    parts = images, _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    real = tf.utils.is_torchvision_available()
    processor = tf.PixtralProcessor(*parts, 4, spatial_merge_size=2) if real else _PixtralStandIn(*parts)
    tower = _TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 8}
    return processor, "[IMG]", {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": tower}


def tiny_vision_model(kind="idefics3", seed=0, auto=tf.AutoModelForImageTextToText, wide=False, **settings):
    """A model and its ``transformers`` processor. No weight is left at a value that would hide its omission."""
    if kind not in tf.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    makers = {"idefics3": _idefics3, "gemma3": _gemma3, "gemma4": _gemma4, "mistral3": _mistral3}
    with mock.patch.object(tf.ProcessorMixin, "check_argument_for_proper_class"):  # It wants a video processor.
        try:
            processor, mark, parts = makers[kind]() if kind in makers else (_qwen if "qwen" in kind else _llava)(kind)
        except ImportError:  # In transformers 5.17, more processors need it.
            pytest.importorskip("torchvision")
            raise
    processor.chat_template = _TEMPLATE.replace("PICTURE", mark)
    if wide:
        parts["text_config"] = parts["text_config"] | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
        parts["vision_config"] = parts["vision_config"] | {"hidden_size": 64, "intermediate_size": 64}
    if wide and kind == "qwen3_vl":
        parts["text_config"]["rope_parameters"] |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
        parts["vision_config"]["out_hidden_size"] = 64
    tokenizer = processor.tokenizer
    config = tf.AutoConfig.for_model(kind, **parts | settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "image_token", processor.image_token))
    torch.manual_seed(seed)
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.1 * torch.randn_like(weight)
            if kind == "gemma4" and "q_norm" in name:  # Its scores have no other scale, and would magnify rounding.
                weight *= 0.3
    return model.eval(), processor


def tiny_vision_policy(kind="idefics3", train_vision=False, dtype=None, **settings):
    model, processor = tiny_vision_model(kind, **settings)
    for weight in tower_weights(model):
        weight.requires_grad_(train_vision)
    return Policy(model, processor, dtype)


def save_tiny_vision_model(folder, kind="idefics3", **settings):
    model, processor = tiny_vision_model(kind, **settings)
    model.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    if kind == "mistral3" or hasattr(processor, "video_processor"):
        pytest.importorskip("torchvision")
    if hasattr(processor, "video_processor"):
        videos = {"gemma4": "Gemma4", "qwen2_5_vl": "Qwen2VL"}.get(kind, "Qwen3VL")
        processor.video_processor = getattr(tf, f"{videos}VideoProcessor")(patch_size=4)
    processor.save_pretrained(folder)
    return folder


def noise(seed, width=24, height=16):
    return Picture.of(
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))
    )


def prompt_of(policy, *pieces):
    """The ids and media of strings and pictures, one after the other, from the ``transformers`` processor."""
    pictures, processor = [x for x in pieces if isinstance(x, Picture)], policy.processor
    mark = re.search(r"p.text }}{% else %}(.*?){%", processor.tokenizer.chat_template)[1]
    text = "".join(x if isinstance(x, str) else mark for x in pieces)
    images = {"images": [[picture.image() for picture in pictures]]} if pictures else {}
    ids = list(map(int, processor.processor(text=[text], add_special_tokens=False, **images)["input_ids"][0]))
    return ids, processor.media(ids, pictures)


def picture_prompts(policy):
    """The same text with two pictures of one size, two pictures in either order, one twice, and none."""
    a, b, tall = noise(0), noise(1), noise(2, 16, 32)
    pieces = [[a], [b], [a, " or ", tall], [tall, " or ", a], [b, b], []]
    return [prompt_of(policy, "Look: ", *some, " What?") for some in pieces]


def picture_batch(policy, size=2, seed=0, prompts=None):
    rng, rows = random.Random(seed), []
    for group, (ids, media) in enumerate(prompts or picture_prompts(policy)):
        for _ in range(size):
            completion = [5] * rng.randint(0, 1) + [rng.randrange(3, 259) for _ in range(rng.randint(1, 6))]
            tokens = {"id": ids + completion, "sampled": [False] * len(ids) + [True] * len(completion)}
            rows.append({"tokens": tokens, "input_media": media, "group": group, "reward": rng.random()})
    return from_rows(rows)


def plain_inputs(policy, ids, media):
    """A row as the ``transformers`` processor gives it, its pictures all in one call."""
    given, processor = {"input_ids": torch.tensor([list(ids)])}, policy.processor
    if not media:
        return given
    images = [[medium.data.image() for medium in media]]
    processed = processor.processor(text=[processor.token * len(media)], images=images, return_tensors="pt")
    types = {name: (given["input_ids"] == processor.placeholder).long() for name in processed if "token_type" in name}
    return {name: value for name, value in processed.items() if name != "attention_mask"} | given | types


def plain_token_log_probs(policy, ids, media, model=None):
    """``[len(ids) - 1]``: of each token after the first, from the unchanged model."""
    inputs = plain_inputs(policy, ids, media)
    logits = (model or policy.model)(**inputs, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def plain_picture_log_probs(policy, batch, model=None):
    """``[N, T]``, a row at a time."""
    result = torch.zeros(batch["tokens", "id"].shape)
    for i, (length, media) in enumerate(zip(batch["length"].tolist(), row_media(batch), strict=True)):
        result[i, 1:length] = plain_token_log_probs(policy, batch["tokens", "id"][i, :length].tolist(), media, model)
    return result * batch["tokens", "sampled"]


def tower_runs(policy):
    """A list that grows by one for each picture that a LLaVA's tower is given from now on."""
    runs = []
    for module in policy.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(lambda _, given: runs.extend(given[0]))
    return runs
