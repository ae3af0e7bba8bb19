import pytest
from tiny import tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlkit.chat import Renderer


@pytest.fixture(scope="module")
def chat():
    """Like SentencePiece, it puts a space before a text."""
    spaced = Tokenizer(models.BPE({x: i for i, x in enumerate(["▁", "a", "b", "▁a", "ab"])}, [("▁", "a"), ("a", "b")]))
    spaced.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaced.add_special_tokens(["</s>"])
    return Renderer(PreTrainedTokenizerFast(tokenizer_object=spaced))


@pytest.mark.parametrize("context", ["b", "b</s>", "ab ab" * 99, "a b</s>" * 99], ids=range(4))
@pytest.mark.parametrize("text", ["ab b", " ab"])
def test_text_is_tokenised_as_it_would_be_in_its_whole_context(chat, context, text):
    assert chat.encode(context) + chat.encode_after(context, text) == chat.tokenizer.encode(context + text)


def test_no_text_is_lost_where_a_token_would_span_the_border(chat):
    assert chat.tokenizer.convert_ids_to_tokens(chat.encode_after("ba", "b"))[-1] == "b"


@pytest.mark.parametrize("overrides", [False, True])
def test_ids_are_decoded_as_the_tokenizer_does_it(overrides):
    tokenizer = tiny_tokenizer()

    class Shouting(type(tokenizer)):
        def _decode(self, *args, **options):
            return super()._decode(*args, **options).replace("a", "A")

    if overrides:
        tokenizer.__class__ = Shouting
    ids = [*tokenizer.encode("a , b<|im_end|>"), *range(len(tokenizer))]
    assert Renderer(tokenizer).reader.decode(ids) == tokenizer.decode(ids, clean_up_tokenization_spaces=False)
