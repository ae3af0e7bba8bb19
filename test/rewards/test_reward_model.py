import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rlkit.errors import InputError
from rlkit.rewards import RewardModel

WORDS = ["<eos>", "user", "assistant", "a", "b", "c"]
SIZES = {"vocab_size": 6, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["a", "b c a b", "c <eos> c", "b b"]


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="c"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    return tokenizer


def classifier(kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **{"num_labels": 1, "initializer_range": 0.5} | options)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


@pytest.mark.parametrize("pad", [0, None])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_score_is_read_at_the_last_token_also_when_pad_is_eos(tokenizer, pad, batch_size):
    model = classifier(pad_token_id=pad)
    reward = RewardModel(model, tokenizer, batch_size=batch_size)
    chats = [[{"role": "assistant", "content": text}] for text in TEXTS]
    states = [model.model(ids(f"user a <eos> assistant {text} <eos>")).last_hidden_state[0, -1] for text in TEXTS]
    expected = [model.score(state).item() for state in states]
    assert reward([[{"role": "user", "content": "a"}]] * 4, chats) == pytest.approx(expected, abs=1e-4)
    assert model.config.pad_token_id == pad


def test_an_encoder_scores_a_text_in_a_batch_as_it_does_alone(tokenizer):
    model = classifier("bert")
    scores = RewardModel(model, tokenizer)(["a "] * 4, TEXTS)
    assert scores == pytest.approx([model(ids("a " + text)).logits.item() for text in TEXTS], abs=1e-4)


def test_a_saved_model_loads_and_leaves_an_overlong_text_unscored(tokenizer, tmp_path):
    model = classifier()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    scores = RewardModel.from_pretrained(tmp_path, device="cpu", max_length=3)(["a "] * 2, TEXTS[:2])
    assert scores == [pytest.approx(model(ids("a a")).logits.item(), abs=1e-4), None]


def test_a_model_that_is_no_reward_model_is_refused(tokenizer, tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="at random"):
        RewardModel.from_pretrained(tmp_path, device="cpu")
    with pytest.raises(InputError, match="one output"):
        RewardModel(classifier(num_labels=2), tokenizer)


def test_a_saved_adapter_scores_as_under_peft(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    classifier().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    scores = RewardModel.from_pretrained(tmp_path / "adapter", device="cpu")(["a "] * 4, TEXTS)
    assert scores == pytest.approx([model(ids("a " + text)).logits.item() for text in TEXTS], abs=1e-4)
