"""Agreement and speed of ``math_answer`` on the labelled model solutions that come with GSM8K.

python benchmarks/math_grading.py example_model_solutions.jsonl

The file is in github.com/openai/grade-school-math (Cobbe et al., 2021; MIT licence).
"""

import argparse
import time

from rlkit.rewards import math_answer
from rlkit.tasks.sources import read_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    cases = [
        (sample["solution"], row["ground_truth"], sample["is_correct"])
        for row in read_rows(parser.parse_args().path)
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    solutions, answers, _ = zip(*cases, strict=True)
    start = time.perf_counter()
    scores = math_answer(solutions, answers)
    seconds = time.perf_counter() - start
    differing = [case for case, score in zip(cases, scores, strict=True) if score != case[2]]
    for solution, answer, label in differing:
        print(f"labelled {label}: {solution[-80:]!r} against {answer.splitlines()[-1]!r}")
    print(f"{len(cases) - len(differing)} of {len(cases)} agree ({1 - len(differing) / len(cases):.2%})")
    print(f"{len(cases) / seconds:,.0f} solutions a second, the start of the grader process included")


if __name__ == "__main__":
    main()
