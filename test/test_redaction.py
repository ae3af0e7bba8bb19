import dataclasses

import pytest

from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands
from rlkit.redaction import secret_remover, without_secrets

SECRET = "hunter2Zq"


@pytest.mark.parametrize(
    "options",
    [
        *({name: SECRET} for name in ["api_key", "apiKey", "OPENAI_API_KEY", "key", "token", "hf_token", "password"]),
        {"headers": {"X-Api-Key": SECRET, "Authorization": f"Bearer {SECRET}"}},
        {"credentials": {"user": [SECRET]}},
        {"url": f"postgres://me:{SECRET}@db:5432/x"},
        {"url": f"redis://:{SECRET}@db"},
        {"urls": [f"https://{SECRET}@example.com/repo"]},
        {"url": f"https://example.com/v1?model=a&api_key={SECRET}&x=1"},
        {"dsn": f"host=db password='{SECRET}' port=1"},
        {"command": f"serve --port 1 --api-key {SECRET}"},
        {"command": f"serve --url=https://example.com/?token={SECRET}"},
        {"args": ["--verbose", "--token", SECRET]},
        *({name: SECRET} for name in ["api_key_search", "accessKeyId", "hftoken", "pw"]),
        {"headers": [["x-api-key", SECRET]]},
        {"headers": [f"X-API-Key: {SECRET}"]},
        {"command": f"mcp-remote url --header 'Authorization: Basic {SECRET}'"},
        {"command": f"curl -u me:{SECRET} host"},
        {"dsn": f"me:{SECRET}@tcp(db:3306)/x"},
        {"url": f"postgres://me@example.com:{SECRET}@db/x"},
        {"url": f"https://hooks.slack.com/services/{SECRET}"},
        {"env": [{"name": "API_KEY", "value": SECRET}]},
        {"body": f"{{'api_key': '{SECRET}'}}"},
        {"body": f'{{"client_secret": "{SECRET}"}}'},
    ],
    ids=str,
)
def test_a_secret_is_hidden_in_the_config_and_where_it_is_quoted(options):
    config = {"env_options": options}
    assert SECRET not in repr(without_secrets(config)) and SECRET in repr(config)
    assert secret_remover(config)([{"content": f"401 for {SECRET}.", "n": 1}]) == [{"content": "401 for ***.", "n": 1}]


def test_only_the_secret_is_hidden():
    assert without_secrets("https://me:p@ss/word@host:80/a?sig=b&c=d") == "https://me:***@host:80/a?sig=***&c=d"
    plain = {
        "url": "http://host:8000/a@b?x=1",
        "answer_key": "gold",
        "max_tokens": 5,
        "api_key": None,
        "eos_token": ".",
    }
    plain |= {"columns": {"key": "answer"}, "cost_per_token": 0.1}
    plain |= {"api_key_env": "JUDGE_KEY", "image": "python:3@sha256:ab", "system_prompt": "The secret: patience."}
    assert without_secrets(plain) == plain


def test_a_secret_in_an_environment_variable_is_hidden_where_a_tool_quotes_it(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "ab/cd+42==")
    monkeypatch.setenv("PWD", "/data/run7")
    text = "ab/cd+42== in /data/run7: 401 for https://example.com/?k=ab%2Fcd%2B42%3D%3D"
    assert secret_remover({})(text) == "*** in /data/run7: 401 for https://example.com/?k=***"


def test_no_flag_of_a_recipe_is_taken_for_a_secret():
    flags = {f.name: "x" for path in find_commands().values() for f in dataclasses.fields(import_file(path).Config)}
    assert [name for name, value in without_secrets(flags).items() if value != "x" and "key" not in name] == []
