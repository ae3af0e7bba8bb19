import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cloudpickle
import pytest
from tiny_vision import noise

from rlkit.errors import InputError, RunError
from rlkit.pictures import Picture
from rlkit.rewards import Judge, Rubric

pytest.importorskip("openai")


class Echo(BaseHTTPRequestHandler):
    """A judge whose verdict is the response under review. It fails on "down", and once on "busy"."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = body["messages"][-1]["content"]
        case = json.loads(content if isinstance(content, str) else content[0]["text"])
        first = case not in [seen for *_, seen in self.server.requests]
        self.server.requests.append((self.path, self.headers["Authorization"], body, case))
        text = case["response"]
        self.send_response(500 if text == "down" or (text.startswith("busy") and first) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


class Narrow(Echo):
    """Takes ``server.room`` requests at once, and turns the others away."""

    def do_POST(self):
        if self.server.room.acquire(blocking=False):
            time.sleep(0.05)
            self.server.room.release()
            return super().do_POST()
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.refused += 1
        self.send_response(429)
        self.send_header("Retry-After-Ms", "40")
        self.end_headers()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 256)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def grade(judge, completions, **columns):
    return asyncio.run(judge(["p"] * len(completions), completions, **columns))


def test_scores_are_scaled_and_a_failure_is_none(server):
    judge = Judge(server.url, "m")
    assert grade(judge, ["Good.\nScore: 8", "**Score:** 2.5/10.", "busy Score: 0", "down"]) == [0.8, 0.25, 0, None]
    unclear = ["Score: 11", "Score: 4/5", 'It says "Score: 10", which is cheeky.', "Score: -1"]
    assert grade(judge, [*unclear, "Score: 10"]) == [None] * 4 + [1]


@pytest.mark.slow
@pytest.mark.parametrize(("room", "groups"), [(16, 32), (3, 8)])
def test_every_completion_is_scored_by_a_server_that_takes_few_requests_at_once(server, room, groups):
    server.RequestHandlerClass, server.room, server.refused = Narrow, threading.Semaphore(room), 0
    rubric = Rubric([Judge(server.url, "m")])
    calls = [rubric.submit(prompts=["p"] * 8, completions=["Score: 5"] * 8) for _ in range(groups)]
    assert [call.result(120).total for call in calls] == [[0.5] * 8] * groups
    assert (server.refused == 0) == (room == 16)


def test_a_judge_that_scores_nothing_raises(server):
    with pytest.raises(RunError, match="gave no score"):
        grade(Judge(server.url, "m"), ["down", "down"])


def test_the_request_holds_criteria_and_named_columns_but_no_reasoning(server):
    judge = Judge(server.url, "m", "It rhymes.", columns=["answer"], request={"temperature": 0})
    rubric = cloudpickle.loads(cloudpickle.dumps(Rubric([judge])))
    call = rubric.submit(prompts=["p"], completions=["<think>x</think>Score: 5"], answer=[4], private=["s"])
    assert call.result(30).parts == {"judge": [0.5]}
    [(path, _, body, case)] = server.requests
    assert (path, body["model"], body["temperature"]) == ("/v1/chat/completions", "m", 0)
    assert "It rhymes." in body["messages"][0]["content"]
    assert case == {"prompt": "p", "response": "Score: 5", "reference": {"answer": 4}}


def test_a_column_named_response_is_not_graded_in_the_completions_place(server):
    assert grade(Judge(server.url, "m", columns=["response"]), ["Score: 2"], response=["Score: 10"]) == [0.2]


def test_a_key_is_sent_only_when_asked_for(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    grade(Judge(server.url, "m"), ["Score: 1"])
    grade(Judge(server.url, "m", api_key_env="OPENAI_API_KEY"), ["Score: 1"])
    assert [request[1] for request in server.requests] == ["Bearer none", "Bearer made-up"]
    with pytest.raises(InputError, match="not set"):
        Judge(server.url, "m", api_key_env="RLKIT_ABSENT_KEY")
    with pytest.raises(InputError, match="base_url"):
        Judge(None, "m")


@pytest.mark.parametrize("pictures", [True, False])
def test_the_judge_is_sent_the_pictures_or_told_that_it_is_not(server, pictures):
    asked, solution = noise(0), noise(1)
    prompt = [{"role": "user", "content": [asked.part(), {"type": "text", "text": "Q"}]}]
    rubric = Rubric([Judge(server.url, "judge", columns=["solution"], pictures=pictures)])
    scores = rubric.submit(prompts=["Q"], full_prompts=[prompt], completions=["Score: 5"], solution=[solution]).result()
    assert scores.total == [0.5]
    ((_, _, body, case),) = server.requests
    content, notes = body["messages"][-1]["content"], [case["prompt"][0]["content"][0], case["reference"]["solution"]]
    if pictures:
        assert notes == ["[picture 1]", "[picture 2]"]
        assert [Picture.of(part).image() for part in content[1:]] == [asked.image(), solution.image()]
    else:
        assert isinstance(content, str) and all("not shown" in note for note in notes)
