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
    assert without_secrets(plain) == plain


def test_no_flag_of_a_recipe_is_taken_for_a_secret():
    flags = {f.name: "x" for path in find_commands().values() for f in dataclasses.fields(import_file(path).Config)}
    assert [name for name, value in without_secrets(flags).items() if value != "x" and "key" not in name] == []
