"""The server, through plain HTTP: what it refuses, and what it does when clients retry or go away."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from scripted import ScriptedEngine
from sdk_agents import ADD, QUESTION, play, qwen, trained_texts

from rlkit.episodes.endpoint import server

USER = [{"role": "user", "content": QUESTION}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def send(endpoint, body, path=CHAT, **headers):
    connection = http.client.HTTPConnection(urlsplit(endpoint.url).netloc, timeout=30)
    headers = {"authorization": f"Bearer {endpoint.api_key}"} | {k.replace("_", "-"): v for k, v in headers.items()}
    connection.request("POST", path, body if isinstance(body, bytes | Iterator) else json.dumps(body), headers)
    return contextlib.closing(connection)


def post(*args, **headers):
    with send(*args, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def counting():
    numbers = iter(range(10_000))
    return lambda prompt: f"reply {next(numbers)}"


class Gated(ScriptedEngine):
    """Answers only while ``gate`` is set."""

    def __init__(self, policy, reply):
        super().__init__(policy, reply)
        self.gate = threading.Event()

    def _step(self):
        return super()._step() if self.gate.wait(0.002) else []

    def await_requests(self, count):
        while len(self.waiting) < count:
            time.sleep(0.002)


def part(kind, **fields):
    return [{"role": "user", "content": [{"type": kind, **fields}]}]


def test_bad_requests_get_a_clear_error_and_harm_no_episode(tmp_path):
    (file := tmp_path / "picture.png").write_bytes(b"")
    call = {"id": "1", "function": {"name": "add", "arguments": "{"}}
    cases = [
        (CHAT, b'{"messages": [', "Invalid JSON"),
        (CHAT, b"[" * 100_000, "Invalid JSON"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "Invalid JSON"),
        (CHAT, b"\xff", "Invalid JSON"),
        (CHAT, {}, "messages: Field required"),
        (CHAT, {"messages": []}, "no messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [*USER, {"role": "assistant", "tool_calls": [call]}, *USER]}, "tool call"),
        (CHAT, {"messages": part("input_audio")}, "input_audio"),
        (CHAT, {"messages": part("image_url", image_url={"url": str(file)})}, "data"),
        (CHAT, {"messages": USER, "n": 0}, "n: "),
        (CHAT, {"messages": USER, "stop": [""]}, "stop"),
        (CHAT, {"messages": USER, "logprobs": True}, "logprobs"),
        (CHAT, {"messages": USER, "tool_choice": "required"}, "no tools"),
        (CHAT, {"messages": USER, "tools": [{"function": ADD}], "tool_choice": {"function": {"name": "x"}}}, "'x'"),
        (RESPONSES, {"input": "x", "tools": [{"type": "web_search"}]}, "tools.0"),
        (RESPONSES, {"input": "x", "previous_response_id": "resp_1"}, "resp_1"),
        (RESPONSES, {"input": "x", "background": True}, "background"),
        (RESPONSES, {"input": part("input_image", image_url=file.as_uri())}, "data"),
        (MESSAGES, {"messages": part("document")}, "document"),
        (MESSAGES, {"messages": part("image", source={"type": "url", "url": file.as_uri()})}, "source"),
    ]

    def agent(task, endpoint):
        for path, body, cause in cases:
            status, answer = post(endpoint, body, path)
            assert status == 400 and cause in answer["error"]["message"], (body, answer)
        assert post(endpoint, {"messages": USER}, authorization="Bearer wrong")[0] == 401
        assert post(endpoint, {"messages": USER}, "/v1/embeddings")[0] == 404
        assert post(endpoint, b"", content_length=str(server.LARGEST_BODY + 1))[0] == 413
        assert post(endpoint, iter([b" " * 2**20] * 40))[0] == 413  # In chunks, with no length given.
        assert post(endpoint, b"x", content_encoding="gzip")[0] == 415
        return float(post(endpoint, {"messages": USER, "logprobs": False, "user": "me"})[0] == 200)

    batch = play(agent, qwen(counting()))
    assert trained_texts(batch) == ["reply 0"] and batch["reward"].tolist() == [1]


def mutated(value, rng):
    """With one value, somewhere inside, of another kind."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = mutated(value[key], rng)
        return value
    return rng.choice([None, "", "x", 0, -1, 1e99, True, [], [[]], {}, {"type": []}, {"type": "text"}])


@pytest.mark.slow
def test_no_mutation_of_a_request_is_the_servers_fault():
    text = {"type": "text", "text": "5"}
    call, result = {"name": "add", "arguments": "{}"}, {"type": "tool_result", "tool_use_id": "1", "content": [text]}
    bodies = {
        CHAT: {
            "messages": [
                *USER,
                {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": [text]},
            ],
            "tools": [{"type": "function", "function": ADD}],
            "tool_choice": {"function": {"name": "add"}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
            "stop": ["x"],
            "max_tokens": 1,
        },
        RESPONSES: {
            "input": [
                *USER,
                {"type": "function_call", "call_id": "1", **call},
                {"type": "function_call_output", "call_id": "1", "output": [text]},
            ],
            "tools": [{"type": "function", **ADD}],
            "tool_choice": "required",
        },
        MESSAGES: {
            "system": [text],
            "messages": [
                *USER,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
            "tool_choice": {"type": "tool", "name": "add"},
        },
    }
    rng, statuses = random.Random(0), set()

    def agent(task, endpoint):
        for path, body in [*bodies.items()] * 100:
            status, answer = post(endpoint, body := mutated(body, rng), path)
            assert status in (200, 400), (body, answer)
            statuses.add(status)
        return 1.0

    play(agent, qwen(lambda prompt: "5"), max_turns=1000, max_completion_length=1000)
    assert statuses == {200, 400}


def test_a_key_ends_with_its_episode_and_the_server_is_on_loopback_until_the_collector_closes():
    ended, ports = [], []

    def agent(task, endpoint):
        ports.append(urlsplit(endpoint.url).port)
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == ports[0]]
        assert set(listening) == {"127.0.0.1"}
        post(endpoint, {"messages": USER})
        ended.append(endpoint)
        while ended[0] is not endpoint and (answer := post(ended[0], {}, MESSAGES))[0] != 401:
            time.sleep(0.002)
        assert ended[0] is endpoint or answer[1]["error"]["type"] == "authentication_error"
        return 1.0

    assert play(agent, num_generations=2)["reward"].tolist() == [1, 1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))


def test_a_retry_gets_the_first_reply_and_an_unmarked_repeat_is_a_new_sample():
    def agent(task, endpoint):
        answers = [post(endpoint, {"messages": USER}, x_stainless_retry_count=count)[1] for count in "010"]
        assert [answer["choices"][0]["message"]["content"] for answer in answers] == ["reply 0", "reply 0", "reply 1"]
        return 1.0

    assert trained_texts(play(agent, qwen(counting()))) == ["reply 0", "reply 1"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_reply_whose_client_went_away_is_not_trained(stream, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE", 0.01)
    engine = qwen(lambda prompt: "lost" if "First" in prompt else "arrived", engine=Gated)

    def agent(task, endpoint):
        with send(endpoint, {"messages": [{"role": "user", "content": "First"}], "stream": stream}) as connection:
            if stream:
                with connection.getresponse() as response:
                    assert response.readline() == b": keep-alive\n"
            engine.await_requests(1)
        post(endpoint, {})  # The server takes its sockets' events in turn, so it has now seen the first one close.
        engine.gate.set()
        return float(post(endpoint, {"messages": USER})[0] == 200)

    assert trained_texts(play(agent, engine)) == ["arrived"]


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_an_sdk_that_times_out_and_retries_makes_one_branch(sdk):
    module, engine, attempts = pytest.importorskip(sdk), qwen(counting(), engine=Gated), []

    def note(request):
        attempts.append(request)
        if len(attempts) == 2:
            engine.await_requests(1)
            engine.gate.set()

    def agent(task, endpoint):
        options = {"base_url": endpoint.base_url, "api_key": endpoint.api_key, "timeout": 0.3, "max_retries": 9}
        options["http_client"] = module.DefaultHttpxClient(event_hooks={"request": [note]})
        api = module.OpenAI(**options).chat.completions if sdk == "openai" else module.Anthropic(**options).messages
        return float("reply 0" in api.create(model="any", messages=USER, max_tokens=20).to_json())

    batch = play(agent, engine)
    assert len(attempts) >= 2 and len(engine.answered) == 1
    assert trained_texts(batch) == ["reply 0"] and batch["reward"].tolist() == [1]


@pytest.mark.slow
def test_sdks_read_past_keep_alives_and_raise_on_an_error_that_follows_them(monkeypatch):
    openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
    monkeypatch.setattr(server, "KEEP_ALIVE", 0.01)
    engine = qwen(lambda prompt: "five", engine=Gated)

    def agent(task, endpoint):
        gpt, claude = (kind(base_url=endpoint.base_url, api_key=endpoint.api_key) for kind in clients)
        starts = [
            lambda: gpt.chat.completions.create(model="m", messages=USER, stream=True),
            lambda: gpt.responses.create(model="m", input=USER, stream=True),
            lambda: claude.messages.create(model="m", messages=USER, max_tokens=9, stream=True),
        ]
        streams = [start() for start in starts]  # Each returns on the headers, while the engine is held.
        engine.gate.set()
        assert all("five" in repr(list(stream)) for stream in streams)
        engine.gate.clear()
        left_open.extend(start() for start in starts)
        return 1.0

    clients, left_open, errors = (openai.OpenAI, anthropic.Anthropic), [], []

    def reward(completions):
        for stream in left_open:
            with pytest.raises((openai.APIError, anthropic.APIError), match="episode has ended") as error:
                list(stream)
            errors.append(error)
        return [0.0]

    assert trained_texts(play(agent, engine, rewards=reward)) == ["five"] * 3 and len(errors) == 3


@pytest.mark.slow
def test_a_thousand_episodes_have_a_request_open_at_once():
    engine = qwen(lambda prompt: "5", engine=Gated)
    threading.Thread(target=lambda: (engine.await_requests(1000), engine.gate.set()), daemon=True).start()

    async def agent(task, endpoint):
        headers = {"x-api-key": endpoint.api_key}
        async with aiohttp.request("POST", endpoint.url + CHAT, json={"messages": USER}, headers=headers) as response:
            return float((await response.json())["choices"][0]["message"]["content"] == "5")

    assert play(agent, engine, prompts_per_step=100, num_generations=10)["reward"].tolist() == [1] * 1000
