import math

from hypothesis import given
from hypothesis import strategies as st

from rlkit.data import column, from_rows
from rlkit.transforms import TopK

EPISODES = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([0.0, 0.5, 1.0, math.nan]), st.integers(1, 2)), min_size=1, max_size=9
)


@given(EPISODES, st.integers(1, 3), st.sampled_from([None, 0.5, 2.0]), st.randoms())
def test_top_k_keeps_the_best_whole_episodes_of_each_group(episodes, k, least, rng):
    tokens = {"id": [1, 2], "sampled": [False, True]}
    rows = [
        {"tokens": tokens, "group": group, "episode": i, "part": part, "reward": reward, "completion": f"{i}.{part}"}
        for i, (group, reward, parts) in enumerate(episodes)
        for part in range(parts)
    ]
    rng.shuffle(rows)
    best = set()
    for group in range(3):
        ranked = sorted(
            (-reward, i) for i, (g, reward, _) in enumerate(episodes) if g == group and reward >= (least or 0)
        )
        best |= {i for _, i in ranked[:k]}
    kept = TopK(k, least)(from_rows(rows))
    assert column(kept, "completion") == [row["completion"] for row in rows if row["episode"] in best]
