import pytest

from rlkit.errors import InputError
from rlkit.rewards import exact_match, length_penalty, regex_format, think_format


def test_exact_match_compares_text_as_text_outside_reasoning():
    completions = [" 007\n", "7", "<think>no</think> 7", "<think>7", "paris", "b", "x"]
    assert exact_match(completions, ["007", "007", 7.0, 7, "Paris", ["a", "b"], None]) == [1, 0, 1, 0, 0, 1, None]


def test_think_format_needs_one_filled_block_and_a_reply():
    assert think_format(["<think>a</think>b", "a\n</think>b"]) == [1, 1]
    bad = ["b", "<think>a", "<think></think>b", "<think>a</think>", "b<think>a</think>b", "<think>a</think>b</think>"]
    assert think_format(bad) == [0] * 6


def test_regex_format_matches_the_whole_completion():
    assert regex_format(r"A: .+\d")(["A: x\n1 ", "so A: 1", [{"role": "assistant", "content": "A: 12"}]]) == [1, 0, 1]
    with pytest.raises(InputError, match="not a regular expression"):
        regex_format("(")


def test_length_penalty_falls_from_the_free_length_to_the_limit():
    assert length_penalty(10, 6)([[0] * n for n in (0, 6, 7, 10, 50)]) == [0, 0, -0.25, -1, -1]
    with pytest.raises(InputError):
        length_penalty(5, 5)
