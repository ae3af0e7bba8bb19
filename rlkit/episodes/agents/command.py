"""An agent that is a program of its own."""

from __future__ import annotations

import json
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlkit.chat.messages import standard
from rlkit.episodes.agents.handle import Endpoint
from rlkit.errors import InputError
from rlkit.pictures import Picture
from rlkit.rewards.text import message_text
from rlkit.tasks import Task


class Command:
    """Runs a program for each episode, without a shell. An exit status other than 0 fails the episode.

    The program gets ``Endpoint.environ``, and the text of the prompt's last message on its standard input. The file
    ``$RLKIT_TASK`` has the task's ``id``, ``seed``, ``prompt``, ``tools`` and ``row`` as JSON. It may write its reward,
    as JSON, to the file ``$RLKIT_REWARD``. What it prints is never taken for a reward: that may be the model's text.

    Args:
        command: Its arguments, or a line that is split as a shell would split it.
    """

    def __init__(self, command: str | Sequence[str]) -> None:
        try:
            self.args = shlex.split(command) if isinstance(command, str) else list(command)
        except ValueError as error:
            raise InputError(f"The agent's command {command!r} cannot be split into arguments: {error}.") from None
        if not self.args or not shutil.which(self.args[0]):
            raise InputError(
                f"The agent {command!r} is no program that can be run. "
                "Name a function, as agent.py:solve, or give a command, as 'python agent.py'."
            )

    def __call__(self, task: Task, endpoint: Endpoint) -> Any:
        with tempfile.TemporaryDirectory(prefix="rlkit-agent-") as folder:
            given, reward = Path(folder, "task.json"), Path(folder, "reward.json")
            fields = {name: getattr(task, name) for name in ("id", "seed", "prompt", "tools")}
            given.write_text(json.dumps(fields | {"row": dict(task.row)}, default=_as_text))
            text = message_text(standard(task.prompt[-1])) if isinstance(task.prompt, list) else ""
            result = endpoint.run(self.args, text, env={"RLKIT_TASK": str(given), "RLKIT_REWARD": str(reward)})
            if result.returncode:
                output = (result.stderr or result.stdout)[-4000:]
                raise RuntimeError(f"{shlex.join(self.args)} ended with status {result.returncode}:\n{output}")
            return json.loads(reward.read_text()) if reward.exists() else None


def _as_text(value: Any) -> str:
    return value.data_url() if isinstance(value, Picture) else str(value)
