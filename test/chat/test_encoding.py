import pytest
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
