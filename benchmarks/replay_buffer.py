"""Times storing and drawing 4,096 rows of 50 to 500 tokens, each with three strings."""

import random
import statistics
import time

import rlkit
from rlkit.data import from_rows

ROWS = 4096


def main() -> None:
    rng, rows = random.Random(0), []
    for i in range(ROWS):
        length = rng.randint(50, 500)
        tokens = {name: [1] * length for name in ("id", "engine_log_prob", "policy_version")}
        tokens["sampled"] = [False] + [True] * (length - 1)
        rows.append(
            {"tokens": tokens, "group": i // 8, "prompt": f"p{i}", "completion": f"c{i}", "stop_reason": "stop"}
        )
    batch, times = from_rows(rows), []
    for _ in range(5):
        buffer = rlkit.ReplayBuffer(ROWS)
        started = time.process_time()
        buffer.extend(batch)
        stored = time.process_time()
        buffer.sample(ROWS)
        times.append((stored - started, time.process_time() - stored))
    print("Median CPU seconds: extend {:.2f}, sample {:.2f}".format(*map(statistics.median, zip(*times, strict=True))))


if __name__ == "__main__":
    main()
