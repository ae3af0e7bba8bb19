"""A picture in a request reaches the model as it would from a task's own prompt."""

import base64
import json
import urllib.request

import pytest
from tiny_vision import noise, tiny_vision_policy

from rlkit import Collector, LocalEngine, Tasks
from rlkit.data import row_inputs
from rlkit.pictures import Picture

PICTURE = Picture.of(noise(0))
TEXT = {"type": "text", "text": "What is it?"}
CHAT = {"type": "image_url", "image_url": {"url": PICTURE.data_url()}}
RESPONSES = {"type": "input_image", "image_url": PICTURE.data_url(), "detail": "auto"}
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PICTURE.data).decode()}
MESSAGES = {"type": "image", "source": SOURCE}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def in_a_user_message():
    return [user(PICTURE.part(), TEXT)], {
        "chat/completions": {"messages": [user(CHAT, TEXT)]},
        "responses": {"input": [user(RESPONSES, TEXT)]},
        "messages": {"messages": [user(MESSAGES, TEXT)]},
    }


def in_a_tool_result():
    function = {"name": "look", "arguments": "{}"}
    called = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    output = {"type": "function_call_output", "call_id": "1", "output": [RESPONSES]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [MESSAGES]}
    return [user(TEXT), called, {"role": "tool", "tool_call_id": "1", "content": [PICTURE.part()]}], {
        "chat/completions": {
            "messages": [user(TEXT), called, {"role": "tool", "tool_call_id": "1", "content": [CHAT]}]
        },
        "responses": {"input": [user(TEXT), {"type": "function_call", "call_id": "1", **function}, output]},
        "messages": {"messages": [user(TEXT), used, user(result)]},
    }


@pytest.mark.parametrize("case", [in_a_user_message, in_a_tool_result])
def test_a_picture_reaches_the_model_from_every_format(case):
    prompt, bodies = case()

    def agent(task, endpoint):
        for path, body in bodies.items():
            headers = {"x-api-key": endpoint.api_key}
            request = urllib.request.Request(f"{endpoint.base_url}/{path}", json.dumps(body).encode(), headers)
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return 1.0

    def prompts(tasks):
        settings = {"prompts_per_step": 1, "num_generations": 1, "max_turn_length": 1}
        with Collector(tasks, engine, **settings) as collector:
            return [(list(row.ids[:-1]), row.media) for row in row_inputs(next(iter(collector)))]

    engine = LocalEngine(tiny_vision_policy())
    (expected,) = prompts(Tasks([{"prompt": prompt}], lambda completions: [1]))
    assert [media.data for media in expected[1]] == [PICTURE]
    assert prompts(Tasks([{}], agent=agent)) == [expected] * 3


def test_an_agent_can_send_its_tasks_picture_as_it_gets_it():
    def agent(task, endpoint):
        body, headers = json.dumps({"messages": task.prompt}).encode(), {"x-api-key": endpoint.api_key}
        request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return 1.0

    tasks = Tasks([{"prompt": "Look.", "image": PICTURE}], agent=agent)
    with Collector(tasks, LocalEngine(tiny_vision_policy()), 1, num_generations=1, max_turn_length=1) as collector:
        (row,) = row_inputs(next(iter(collector)))
    assert [media.data for media in row.media] == [PICTURE]
