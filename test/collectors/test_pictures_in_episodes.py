"""Pictures from rows, envs, tools and agents, to batches and rewards."""

import pickle

import pytest
import torch
from PIL import Image
from tiny import tiny_model, tiny_policy, tiny_tokenizer
from tiny_vision import noise, plain_inputs, plain_picture_log_probs, tiny_vision_model, tiny_vision_policy
from transformers import AutoModelForSequenceClassification

import rlkit
from rlkit import background
from rlkit.chat import Renderer, pictures_in
from rlkit.data import cat, column, row_media, trim
from rlkit.envs import GymEnv, check_env
from rlkit.rewards import RewardModel

A, B, TALL = noise(0), noise(1), noise(2, 16, 32)
ROWS = [{"prompt": "Q", "images": own} for own in ([A], [], [B], [TALL, A])]
SMALL = {"num_generations": 2, "max_completion_length": 8, "max_turn_length": 3}


@pytest.fixture(scope="module")
def policy():
    return tiny_vision_policy()


def collect(policy, tasks, prompts=1):
    batch = next(rlkit.Collector(tasks, rlkit.LocalEngine(policy), prompts, **SMALL))
    torch.testing.assert_close(
        batch["tokens", "engine_log_prob"], plain_picture_log_probs(policy, batch), atol=1e-4, rtol=0
    )
    return batch


def shown(batch):
    return [[medium.data for medium in media] for media in row_media(batch)]


def nothing(completions):
    return [0.0] * len(completions)


def test_rewards_get_pil_images_and_a_text_prompt_stays_text(policy):
    seen = []

    def reward(prompts, completions, images, **others):
        seen.append((prompts, {isinstance(x, str) for x in completions}, images[1], "full_prompts" in others))
        return nothing(completions)

    batch = collect(policy, rlkit.Tasks(ROWS, reward, shuffle=False), 4)
    assert shown(batch) == [row["images"] for row in ROWS for _ in range(2)]
    wanted = [(["Q", "Q"], {True}, [x.pil() for x in row["images"]], False) for row in ROWS]
    assert sorted(map(wanted.index, seen)) == [0, 1, 2, 3]


def test_pictures_stay_with_their_rows_and_are_kept_once(policy, tmp_path):
    large = noise(3, 200, 200)
    batch = collect(policy, rlkit.Tasks([*ROWS, {"prompt": "Q", "images": [large]}], nothing), 5)
    text = collect(policy, rlkit.Tasks(["Q"], nothing))
    text["group"], text["episode"] = text["group"] + 100, text["episode"] + 100
    joined = cat([text, batch])
    wanted = dict(zip(joined["episode"].tolist(), [(), (), *row_media(batch)], strict=True))
    buffer, loaded = rlkit.ReplayBuffer(9), rlkit.ReplayBuffer(9)
    buffer.extend(joined)
    buffer.dumps(tmp_path / "buffer")
    loaded.loads(tmp_path / "buffer")
    rlkit.save_batch(joined, tmp_path / "batch")
    pickled, mixed = pickle.dumps(joined), joined[torch.randperm(12, generator=torch.manual_seed(0))]
    others = [rlkit.load_batch(tmp_path / "batch"), pickle.loads(pickled), loaded.sample(4), joined.clone()]
    for other in (*others, trim(mixed[:5]), mixed[mixed["length"] > 30], mixed[:1]):
        assert row_media(other) == [wanted[episode] for episode in other["episode"].tolist()]
        assert shown(other) == list(map(pictures_in, column(other, "prompt")))
    for size in (len(pickled), (tmp_path / "batch").stat().st_size, (tmp_path / "buffer").stat().st_size):
        assert len(large.data) < size < 2 * len(large.data)


class Slides:
    def reset(self, task):
        self.left = [TALL.pil(), B.data_url()]
        return [{"role": "user", "content": [{"type": "image", "image": A.pil()}]}]

    def step(self, message):
        if not self.left:
            return rlkit.Step(reward=1.0, done=True)
        return rlkit.Step([{"role": "user", "content": ["Next", {"type": "image", "image": self.left.pop()}]}])


def test_an_env_shows_a_picture_in_each_turn(policy, tmp_path):
    assert check_env(Slides) == []
    batch = collect(policy, rlkit.Tasks([{}], env=Slides))
    assert [x.image() for x in shown(batch)[-1]] == [x.image() for x in (A, B, TALL)]
    rlkit.save_batch(batch, tmp_path / "batch")


def test_a_gym_env_may_describe_its_state_by_a_picture(policy):
    class Screen:
        def reset(self, seed):
            return A, {}

        def step(self, action):
            return B, 1.0, False, False, {}

    tasks = rlkit.Tasks([{}], env=lambda: GymEnv(Screen, "Play.", describe=lambda state: state))
    assert shown(collect(policy, tasks))[-1] == [A, B, B]


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        (A.pil(), [A]),
        (["Before", A, {"zoom": 2}, B.pil()], ["Before", A, '{"zoom": 2}', B]),
        ([{"type": "text", "text": "As in TRL"}, {"type": "image", "image": A.pil()}], ["As in TRL", A]),
        ({"crop": A.pil()}, ['{"crop": "[picture 1]"}', A]),
        ([{"type": "image", "path": "a.png"}], '[{"type": "image", "path": "a.png"}]'),
        (Image.new("RGB", (0, 9)), "Error: The result cannot be shown"),
        ({"type": "image", "image": b"broken"}, "Error: The result cannot be shown"),
    ],
    ids=range(7),
)
def test_a_tool_returns_pictures(result, wanted):
    def look():
        return result

    call = {"tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    content = background.run_async(rlkit.ToolEnv([look]).step(call)).result(60).messages[0]["content"]
    if isinstance(wanted, str):
        assert content.startswith(wanted)
    else:
        pixels = [x.image() if isinstance(x, rlkit.Picture) else x for x in wanted]
        assert [part["image"].image() if "image" in part else part["text"] for part in content] == pixels


def test_a_text_model_refuses_the_data():
    with pytest.raises(rlkit.InputError, match="takes only text"):
        next(rlkit.Collector(rlkit.Tasks(ROWS[:1], nothing), rlkit.LocalEngine(tiny_policy()), 1, **SMALL))
    with pytest.raises(rlkit.InputError, match=r"row 3: .*takes only text"):
        rows = [row | {"completion": "A"} for row in (ROWS[1], ROWS[1], ROWS[0])]
        rlkit.ConversationCollector(rlkit.Conversations(rows), tiny_tokenizer())


def test_a_reward_model_sees_the_picture_or_refuses(policy):
    model, processor = tiny_vision_model("gemma3", auto=AutoModelForSequenceClassification, num_labels=1)
    reward = RewardModel(model, processor)
    batch = collect(policy, rlkit.Tasks(ROWS[::2], reward), 2)
    renderer = Renderer(reward.processor)
    for prompt, reply, score in zip(*(column(batch, key) for key in ("prompt", "completion", "reward")), strict=True):
        read = renderer.input(renderer.text([*prompt, {"role": "assistant", "content": reply}]))
        assert len(read.media) == 1
        assert score == pytest.approx(model(**plain_inputs(reward, read.ids, read.media)).logits.item(), abs=1e-4)
    blind = RewardModel(
        AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config), tiny_tokenizer()
    )
    with pytest.raises(rlkit.InputError, match="reward model takes only text"):
        blind(column(batch, "prompt"), column(batch, "completion"))
