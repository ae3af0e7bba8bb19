"""Times one side on one workload, in a process of its own, and prints the result as JSON. ``compare.py`` calls it."""

from __future__ import annotations

import importlib
import json
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import jsonargparse
import torch
import transformers
import workloads


@dataclass
class Case:
    """``side`` names a module. The peer's ``dtype`` may also be ``bfloat16-weights``."""

    side: str
    workload: str
    dtype: str
    steps: int
    data: str
    tokenizer: str
    device: str
    micro_batch: int = 0
    cpu_time: bool = False

    def __post_init__(self) -> None:
        self.clock = time.process_time if self.cpu_time else time.perf_counter
        self.work = workloads.WORKLOADS[self.workload]
        if self.work.model == workloads.VISION:
            self.processor = transformers.AutoProcessor.from_pretrained(self.work.model)
            self.processor.image_processor.do_image_splitting = False
            self.rows = workloads.picture_rows(self.steps * self.work.prompts)
            return
        self.problems = workloads.read_gsm8k(self.data)
        self.processor = transformers.AutoTokenizer.from_pretrained(self.tokenizer)
        self.rows = workloads.make_rows(self.work, self.problems, self.processor)


def peak_memory(device: str) -> float:
    """In GB: the most that torch allocated on a GPU, or the largest resident size of the process on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


if __name__ == "__main__":
    case: Any = jsonargparse.auto_cli(Case, as_positional=False)
    result = importlib.import_module(case.side).run(case)
    if case.work.method != "to-target":  # The first step is a warm-up, unless it is the only one.
        result |= {key: result[key][1:] or result[key] for key in ("steps", "updates") if key in result}
    print(json.dumps({"memory": peak_memory(case.device)} | result))
