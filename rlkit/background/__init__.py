"""How users' rewards, envs and tools are called: on which thread, and within what time.

``placement.py`` has the rules. Each call is a ``Call``: a future with a time limit of its own. Some calls need the main
thread, so whoever waits for one uses ``wait``, which runs them. All other threads are daemons: a call that hangs can be
abandoned, and does not keep the process alive.
"""

from rlkit.background.call import Call, Overdue, gather, off_the_clock
from rlkit.background.event_loop import run_async
from rlkit.background.main_thread import leave_calls_to_main, run_queued, wait
from rlkit.background.placement import Worker, call_reward, call_tool, threadsafe
from rlkit.background.supervised import Supervised
from rlkit.background.threads import submit
from rlkit.background.traits import layers

__all__ = [
    "Call",
    "Overdue",
    "Supervised",
    "Worker",
    "call_reward",
    "call_tool",
    "gather",
    "layers",
    "leave_calls_to_main",
    "off_the_clock",
    "run_async",
    "run_queued",
    "submit",
    "threadsafe",
    "wait",
]
