"""The client that both kinds of server share, against servers that fail."""

import contextlib
import itertools
import pickle
import threading
import time

import pytest
import torch
from engines.test_local import WARM, perturb, requests, worst_gap
from hypothesis import given
from hypothesis import strategies as st
from served import servable_policy
from sglang_stand_in import StandIn
from tiny_vision import noise, prompt_of, tiny_vision_model, tiny_vision_policy

from rlkit.cli.config.engine import EngineConfig
from rlkit.engines import Request, SGLangServerEngine
from rlkit.engines.external import weights
from rlkit.engines.external.routing import Router
from rlkit.errors import InputError, RunError
from rlkit.model_input import ModelInput
from rlkit.models import LoRA, Policy

pytest.importorskip("aiohttp")
ONE = Request([4, 5], 10, 0, WARM)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    servable_policy().save_pretrained(folder := tmp_path_factory.mktemp("served"))
    return folder


@pytest.fixture
def server(folder):
    with StandIn(folder) as server:
        yield server


@pytest.fixture
def engine(server, tmp_path):
    with SGLangServerEngine(servable_policy(), server.url, weights_dir=tmp_path, retries=1) as engine:
        engine.sync()
        yield engine
    assert not list(tmp_path.iterdir())


def prompts(server):
    return [body["input_ids"] for route, body in server.log if route == "generate" and len(body["input_ids"]) < 300]


def test_a_passing_failure_is_retried_and_a_broken_stream_goes_on_where_it_broke(engine, server):
    server.faults = {"update_weights_from_disk": [503]}
    perturb(engine.policy)
    engine.sync()
    server.faults = {"generate": [lambda **body: itertools.islice(server.generate(**body), 4), 503]}
    assert worst_gap(engine, [ONE]) < 1e-3
    assert [len(prompt) for prompt in prompts(server)] == [2, 2, 6]
    assert (
        len({body["sampling_params"]["sampling_seed"] for route, body in server.log[-3:] if route == "generate"}) == 2
    )


@pytest.mark.parametrize(
    "fault, message, calls",
    [
        (503, "no retry left of 1: 503", 2),
        (lambda **_: [{"error": {"message": "out of memory"}}], "no retry left.*out of memory", 2),
        (400, "answered 400", 1),
        (lambda **_: [{}], "cannot read", 1),
    ],
)
def test_retries_are_bounded_and_the_error_names_the_server(engine, server, fault, message, calls):
    server.faults = {"generate": [fault] * 9}
    with pytest.raises(RunError, match=f"SGLang server at {server.url} .*{message}"):
        engine.generate([ONE])
    assert len(prompts(server)) == calls


@pytest.mark.parametrize("route", ["generate", "update_weights_from_disk"])
def test_a_server_that_hangs_times_out_and_is_not_left_paused(engine, server, route):
    release = threading.Event()
    server.faults = {route: [lambda **_: release.wait(20) and []]}
    engine.servers[0].timeout = 0.5
    perturb(engine.policy)
    with pytest.raises(RunError, match=f"{server.url} has not answered for 0.5 s"):
        engine.generate([ONE])
    release.set()
    assert server.unpaused.is_set() and engine.version is None


def test_a_step_does_not_wait_for_the_server_and_an_abort_hangs_up(engine, server):
    server.unpaused.clear()
    engine.add(long := Request([4, 5], 2000, 0, WARM))
    assert [engine.step() for _ in range(3)] == [[], [], []]
    engine.abort(long)
    server.unpaused.set()
    deadline = time.monotonic() + 10
    while ("disconnected", {}) not in server.log:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_server_that_was_restarted_is_not_sampled_from(engine, server):
    server.faults, server.version = {"generate": [503]}, "default"
    with pytest.raises(RunError, match="no longer holds this run's weights"):
        engine.generate([ONE])


def test_two_engines_cannot_share_a_server(engine, server):
    with SGLangServerEngine(servable_policy(), server.url) as other:
        other.sync()
    perturb(engine.policy)
    with pytest.raises(RunError, match="servers of its own"):
        engine.sync()


@pytest.mark.parametrize("size, cause", [(0.05, "stale weights"), (2e-4, "kept its old weights")])
def test_weights_that_did_not_arrive_stop_the_run(engine, server, size, cause):
    if size > 0.01:
        engine._check._earlier.clear()
    server.faults = {"update_weights_from_disk": [lambda **_: None]}
    for weight in engine.policy.parameters():
        weight.data += size * torch.randn_like(weight)
    engine.policy.mark_updated()
    with pytest.raises(RunError, match=f"{server.url} disagrees with the learner.*{cause}"):
        engine.generate([ONE])


def test_a_cache_that_outlives_an_update_stops_the_run(engine, server):
    stamp = engine.stamp
    server.faults = {"generate": [lambda **body: server.generate(**body | {"cache_salt": stamp})]}
    perturb(engine.policy)
    with pytest.raises(RunError, match="disagrees with the learner"):
        engine.sync()


def test_a_model_of_several_files_arrives_whole(engine, monkeypatch):
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 30_000)
    assert len(list(weights.buckets(engine.policy.named_weights()))) > 3
    perturb(engine.policy)
    assert worst_gap(engine, [ONE]) < 1e-3


@pytest.mark.parametrize(
    "takes, targets, alone", [(True, ["q_proj"], True), (False, ["q_proj"], False), (True, ["embed_tokens"], False)]
)
def test_the_adapter_travels_alone_where_it_can_and_merged_elsewhere(tmp_path, takes, targets, alone):
    pytest.importorskip("peft")
    model = servable_policy("qwen2").model
    model.save_pretrained(tmp_path)
    policy = Policy(LoRA(4, target_modules=targets).add_to(model))
    with StandIn(tmp_path, lora=takes) as server:
        with SGLangServerEngine(policy, server.url) as engine:
            for _ in range(3):
                perturb(policy)
                assert worst_gap(engine, [ONE]) < 1e-3
            assert (len(server.adapters), len(list(engine._folder.iterdir()))) == (alone, 2 * alone)
        assert [route for route, _ in server.log].count("update_weights_from_disk") == (1 if alone else 3)
        assert not server.adapters


def test_a_group_and_its_later_turns_stay_on_one_server_and_all_are_updated(folder):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(StandIn(folder)) for _ in range(2)]
        config = EngineConfig(engine="sglang-server", engine_urls=[server.url for server in servers])
        engine = stack.enter_context(pickle.loads(pickle.dumps(config)).build_engine(servable_policy()))
        perturb(engine.policy)
        first = requests()
        assert worst_gap(engine, first) < 1e-3
        engine.generate([Request([*request.prompt, 7, 8], 1) for request in first[:3] + first[6:9]])
        one, other = ([tuple(prompt) for prompt in prompts(server)] for server in servers)
        assert (len(one), len(other)) == (12, 6) and not set(one) & set(other)
        with config.build_engine(engine.policy, 1, 2) as second:
            assert [server.url for server in second.servers] == [servers[1].url]


@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 9), max_size=3)), max_size=30))
def test_a_prompt_goes_where_its_start_went(turns):
    router, loads = Router(), [0, 0, 0]
    for root in range(6):
        loads[router(ModelInput([9, root]), loads)] += 1
    assert loads == [2, 2, 2]
    places = [router(ModelInput([9, root, *more]), [5, 0, 5]) for root, more in turns]
    assert places == [root % 3 for root, _ in turns]


def test_a_wrong_server_is_refused_and_leaves_nothing(server, tmp_path):
    server.faults = {"server_info": [404, dict]}
    with pytest.raises(InputError, match="not a SGLang that rlkit can use"):
        SGLangServerEngine(servable_policy(), server.url, weights_dir=tmp_path)
    with pytest.raises(RunError, match=r"docs/engines\.md"):
        SGLangServerEngine(servable_policy(), server.url, weights_dir=tmp_path)
    with pytest.raises(InputError, match="not a server's URL"):
        SGLangServerEngine(servable_policy(), server.url.removeprefix("http://"))
    with pytest.raises(InputError, match="once"):
        SGLangServerEngine(servable_policy(), [server.url, server.url + "/v1"])
    with pytest.raises(InputError, match="weights_dir"):
        SGLangServerEngine(servable_policy(), server.url, weights_dir=tmp_path / "absent")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        {"engine": "vllm-server"},
        {"engine_timeout": 3},
        {"vllm_kwargs": {"max_model_len": 9}},
        {"engine": "sglang-server", "engine_urls": ["unused"], "engine_memory_gb": 1},
    ],
)
def test_flags_that_cannot_apply_are_errors(flags):
    with pytest.raises(InputError, match="--engine"):
        EngineConfig(**flags)


def test_sglang_refuses_pictures(server):
    policy = tiny_vision_policy("llava")
    ids, media = prompt_of(policy, noise(0), "?")
    with SGLangServerEngine(policy, server.url) as engine, pytest.raises(InputError, match="takes no pictures"):
        engine.add(Request(ids, 1, media=media))


@pytest.mark.parametrize(("train_vision", "rank"), [(False, 2), (True, None)])
def test_an_adapter_on_the_vision_tower_is_not_sent_alone(train_vision, rank):
    model, processor = tiny_vision_model("llava")
    assert weights.adapter_rank(Policy(LoRA(2).add_to(model, train_vision), processor)) == rank
