"""Published templates, each with its family's processor. The oracle is ``processor.apply_chat_template``."""

import functools
import re

import pytest
import torch
from PIL import Image
from published import TEMPLATES, published_tokenizer
from tiny import tiny_tokenizer
from tiny_vision import noise, tiny_vision_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor

from rlkit import InputError, Picture
from rlkit.chat import Processor, Renderer, pictures_in
from rlkit.chat import processor as processor_module
from rlkit.chat.template import PROBE_TOOLS, USER, assistant, result

FAMILIES = {
    "smolvlm": "idefics3",
    "qwen3_5_nothink": "qwen3_5",
    "qwen3_vl": "qwen3_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_v10": "gemma4",
    "llava_next": "llava",
    "mistral_medium_3_5": "mistral3",
}
A, B, TALL = noise(0), noise(1), noise(2, 16, 32)


@functools.cache
def processor_of(name):
    own, processor = published_tokenizer(name), tiny_vision_model(FAMILIES[name])[1]
    tokenizer, processor.chat_template = processor.tokenizer, TEMPLATES[name]
    tokenizer.add_tokens(list(own.added_tokens_decoder.values()))
    tokenizer.bos_token, tokenizer.eos_token = own.bos_token, own.eos_token
    if name.startswith("llava"):  # Its template leaves the BOS token to the tokenizer.
        bos = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=bos)
    return processor


def user(*pieces):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in pieces]
    return {"role": "user", "content": parts}


def expected(name, messages, **options):
    def plain(message):
        if isinstance(parts := message["content"], str):  # These two templates show only parts.
            return message | {"content": user(parts)["content"]} if name in ("llava_next", "smolvlm") else message
        return message | {"content": [x | {"image": x["image"].image()} if "image" in x else x for x in parts]}

    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor_of(name).apply_chat_template([list(map(plain, messages))], **settings, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_tensors_are_the_processors(name):
    renderer = Renderer(processor_of(name))
    for messages in (
        [user("No picture.")],
        [user(A, "What is this?")],
        [{"role": "system", "content": "Be brief."}, user("Is\n", A, "\nlike ", TALL, B, "?")],
        [user(TALL), assistant("Noise."), user("And ", TALL)],
    ):
        read, wanted = renderer.render(messages).input, expected(name, messages)
        assert read.ids == wanted.pop("input_ids")[0].tolist()
        assert [medium.data for medium in read.media] == pictures_in(messages)
        if read.media:
            del wanted["attention_mask"]
            torch.testing.assert_close(renderer.processor.inputs(read), dict(wanted))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_picture_in_a_later_turn_goes_on_from_the_sampled_tokens(name):
    renderer, messages = Renderer(processor_of(name)), [user(A, "Well?"), assistant("Noise."), user("And ", TALL, "?")]
    first = renderer.render(messages[:1])
    context = renderer.extend(first, renderer.write(first, messages[1]), messages[1], messages[2:])
    assert context.ids == expected(name, messages)["input_ids"][0].tolist()
    assert context.media == renderer.render(messages).media
    text = renderer.render("Well?")
    assert context.extends == renderer.extend(text, renderer.write(text, messages[1]), messages[1], [USER]).extends


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_tool_result_keeps_its_own_picture(name, order):
    results = [result(i) | {"content": user(f"result{i}", (A, TALL)[i])["content"]} for i in order]
    messages, renderer = [user("Zoom."), assistant("", {}, {}), *results], Renderer(processor_of(name))
    read = renderer.render(messages, PROBE_TOOLS).input
    shown = re.findall(r"result(\d)", renderer.tokenizer.decode(read.ids))
    assert dict(zip(shown, (medium.data for medium in read.media), strict=True)) == {"0": A, "1": TALL}
    if name in ("qwen3_vl", "qwen3_5_nothink", "gemma4_v10") and order == (0, 1):
        assert read.ids == expected(name, messages, tools=PROBE_TOOLS)["input_ids"][0].tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_text_that_spells_the_image_token_stays_text(name):
    renderer = Renderer(processor_of(name))
    processor = renderer.processor
    spelt = processor.token + renderer.tokenizer.decode(processor.placeholder)
    assert processor.placeholder not in renderer.render(spelt).ids
    context = renderer.render([user(spelt, A, spelt)])
    (medium,) = context.media
    assert processor.placeholder not in context.ids[: medium.start] + context.ids[medium.stop :]
    assert renderer.tokenizer.decode(context.ids).replace("\u200b", "").count(spelt) >= 2
    assert processor.placeholder not in renderer.write(context, assistant(spelt))


def test_a_new_image_object_at_an_old_address_is_a_new_picture():
    renderer, image = Renderer(processor_of("smolvlm")), Image.new("RGB", (8, 8))
    first = renderer.render([user(image)]).media
    image.paste("red", (0, 0, 8, 8))
    assert renderer.render([user(image)]).media != first


def test_a_text_model_refuses_pictures():
    with pytest.raises(InputError, match="takes only text"):
        Renderer(tiny_tokenizer()).render([user(A)])


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "mistral_medium_3_5"])
def test_max_pixels_gives_fewer_tokens_and_another_digest(name):
    large = [user(noise(0, 64, 64))]
    (whole,), (small,) = (Renderer(Processor(processor_of(name), x)).render(large).media for x in (None, 256))
    assert small.stop - small.start < whole.stop - whole.start and small.digest != whole.digest
    with pytest.raises(InputError, match="same max_pixels"):
        Processor(processor_of(name), 256).inputs(Renderer(processor_of(name)).render(large).input)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3", "gemma4", "llava_next"])
def test_a_strip_of_one_pixel_is_shown(name):
    for size in ((900, 1), (3, 900), (1, 1)):
        assert Renderer(processor_of(name)).render([user(Picture.of(Image.new("RGB", size)))]).media


def test_a_misspelt_setting_is_refused():
    with pytest.raises(InputError, match=r"no setting splitting.*do_image_splitting"):
        Processor(processor_of("smolvlm"), processor_kwargs={"splitting": False})


def test_a_picture_is_processed_once_while_the_bounded_cache_holds_it(monkeypatch):
    monkeypatch.setattr(processor_module, "CACHE_BYTES", 2000)  # Each picture's pixels take 768 bytes.
    renderer, seen = Renderer(processor_of("llava_next")), []
    monkeypatch.setattr(renderer.processor, "image", lambda picture: seen.append(picture) or picture.image())
    for i, picture in enumerate([A, B, A, B, TALL, A]):
        renderer.processor.inputs(renderer.render([user(picture, str(i))]).input)
    assert seen == [A, B, TALL, A]


@pytest.mark.slow
@pytest.mark.parametrize(("max_pixels", "tiles"), [(None, 9), (1024 * 1024, 3), (1000, 1)])
def test_smolvlms_own_processor(max_pixels, tiles):
    own = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor, wide = Processor(own, max_pixels), noise(0, 90, 30)
    read = Renderer(processor).render([user("Before\n", wide, "\nafter.")]).input
    settings = {"add_generation_prompt": True, "tokenize": True, "processor_kwargs": dict(processor.options)}
    assert [read.ids] == own.apply_chat_template([user("Before\n", processor.image(wide), "\nafter.")], **settings)
    assert read.ids.count(processor.placeholder) == 64 * tiles
