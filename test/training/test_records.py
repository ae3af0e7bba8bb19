from tabular import row

from rlkit.data import from_rows
from rlkit.training.records import rows_to_show


def test_the_second_group_shown_is_the_first_whose_scored_rewards_differ():
    rewards = [(0, 0), (1, None), (0, 1), (1, 0)]
    batch = from_rows([row("-s", group=group, reward=x) for group, pair in enumerate(rewards) for x in pair])
    assert rows_to_show(batch)["group"].tolist() == [0, 0, 2, 2]
    assert rows_to_show(batch[:4])["group"].tolist() == [0, 0, 1, 1]
    assert rows_to_show(batch[:2])["group"].tolist() == [0, 0]
