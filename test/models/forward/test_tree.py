from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ragged_batch

from rlkit.models.forward.micro_batches import plan_micro_batches
from rlkit.models.forward.tree import PrefixTree

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=7), min_size=1, max_size=9)


@settings(max_examples=200)
@given(sequences, sequences)
def test_blocks_pair_each_query_with_each_ancestor_once(rows, cached):
    known = [max(n for other in cached for n in range(len(row) + 1) if row[:n] == other[:n]) for row in rows]
    tree = PrefixTree([np.array(row, np.int64) for row in rows], known)
    nodes = {tuple(row[: t + 1]): tree.index[i, t] for i, row in enumerate(rows) for t in range(len(row))}
    assert sorted(nodes.values()) == list(range(len(tree.positions)))
    new = {tuple(row[: t + 1]) for row, n in zip(rows, known, strict=True) for t in range(n, len(row))}
    pairs = Counter(
        (tree.queries[q], k)
        for queries, keys, causal in tree.blocks
        for q in range(queries.start, queries.stop)
        for k in range(keys.start, keys.start + q - queries.start + 1 if causal else keys.stop)
    )
    assert pairs == Counter((nodes[path], nodes[path[:n]]) for path in new for n in range(1, len(path) + 1))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("unit", ["episode", "group"])
@pytest.mark.parametrize("budget", [1, 30, 70, 10_000])
def test_micro_batches_keep_units_whole_and_stay_in_budget(budget, unit, shared):
    batch = ragged_batch(groups=5)
    plans = plan_micro_batches(batch, budget, unit=unit, shared=shared)
    assert sorted(i for plan in plans for i in plan) == list(range(len(batch)))
    assert sum(len(batch[unit][plan].unique()) for plan in plans) == len(batch[unit].unique())
    assert (len(plans) == 1) == (budget == 10_000)
    for plan in plans:
        rows = [batch["tokens", "id"][i, : batch["length"][i]].tolist() for i in plan]
        distinct = len({tuple(row[: t + 1]) for row in rows for t in range(len(row))})
        assert (distinct if shared else len(rows) * max(map(len, rows))) <= budget or len(
            batch[unit][plan].unique()
        ) == 1
