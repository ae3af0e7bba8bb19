"""Convolutions and scans on a prefix tree. The oracle is the definition, a sequence and a token at a time."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import relative_error

from rlkit.engines.local import state_slots
from rlkit.engines.local.state_slots import StateSlots
from rlkit.models.forward import recurrent_operations, tree_recurrence
from rlkit.models.forward.recurrence import Convolution, Scan
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.forward.tree_recurrence import TreeRecurrence

NAME, TOKENS = (0, "state"), 5
KINDS = ["convolution", "bare convolution", "delta rule", "grouped delta rule", "delta rule by channel", "mamba"]


def by_definition(work, state=None):
    """The outputs and the last state of one sequence."""
    if isinstance(work, Convolution):
        width = work.weight.shape[1]
        x = torch.cat([torch.zeros(width - 1, work.x.shape[1]) if state is None else state, work.x])
        out = F.conv1d(x.T, work.weight[:, None], work.bias, groups=x.shape[1]).T
        return F.silu(out) if work.silu else out, x[1 - width :]
    q, k = (x.repeat_interleave(work.v.shape[1] // x.shape[1], 1) for x in (work.q, work.k))
    if work.delta:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q * q.shape[2] ** -0.5
    state, outputs = torch.zeros(*k.shape[1:], work.v.shape[2]) if state is None else state, []
    for t, v in enumerate(work.v):
        state = state * work.g[t, :, :, None].exp()
        u = work.beta[t, :, None] * (v - torch.einsum("hk,hkv->hv", k[t], state) * work.delta)
        state = state + k[t, :, :, None] * u[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(outputs), state


def table(kind):
    """The work of each token id, and the tensors that take a gradient."""
    torch.manual_seed(0)
    if "convolution" in kind:
        full = kind == "convolution"
        work = Convolution(
            torch.randn(TOKENS, 6), torch.randn(6, 2 + 2 * full), torch.randn(6) if full else None, full, None
        )
    else:

        def stock(*given):
            *tensors, states = given
            states = [None] * len(tensors[0]) if states is None else states
            rows = [
                by_definition(Scan(*row, work.delta, None), state) for *row, state in zip(*tensors, states, strict=True)
            ]
            return tuple(map(torch.stack, zip(*rows, strict=True)))

        q, k = torch.randn(2, TOKENS, 2 if kind in ("grouped delta rule", "mamba") else 4, 5)
        g = -0.3 * torch.rand(TOKENS, 4, 5 if "channel" in kind else 1)
        g[0, 0] = -50  # A head that forgets all.
        work = Scan(
            q.clone(), k.clone(), torch.randn(TOKENS, 4, 3), g, 2 * torch.rand(TOKENS, 4), "delta" in kind, stock
        )
    return work, [x.requires_grad_() for x in work if isinstance(x, torch.Tensor)]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(recurrent_operations, "CHUNK", 4)
    monkeypatch.setattr(tree_recurrence, "_WORTH_A_STATE", 3)
    monkeypatch.setitem(state_slots._WINDOW, "cpu", 4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_has_each_sequences_outputs_states_and_gradients(kind, seed):
    rng, (work, leaves) = random.Random(seed), table(kind)
    rows = [rng.choices(range(TOKENS), k=9)]
    for _ in range(6):
        rows.append(rng.choice(rows)[: rng.randint(1, 12)] + rng.choices(range(TOKENS), k=rng.choice([0, 1, 2, 7])))
    rows = [np.array(row) for row in rows]
    # As from a prefix cache: each row knows the longest of some prefixes that it starts with.
    stems = [rng.choice(rows)[: rng.randint(1, 8)] for _ in range(seed)]
    known = [max((len(s) for s in stems if np.array_equal(row[: len(s)], s)), default=0) for row in rows]
    states = {s.tobytes(): {NAME: by_definition(work.take(torch.tensor(s)))[1]} for s in stems}
    tree = PrefixTree(rows, known)
    recurrence = TreeRecurrence(tree, [states.get(row[:n].tobytes()) for row, n in zip(rows, known, strict=True)], True)
    out = recurrence(NAME, work.take(torch.tensor(tree.tokens)))

    got, expected = [], []
    for row, nodes, n, end in zip(rows, tree.index, known, recurrence.take_ends(), strict=True):
        outputs, last = by_definition(work.take(torch.tensor(row)))
        got += [out[tree.queries.searchsorted(nodes[n : len(row)])].flatten(), end[NAME].flatten()]
        expected += [outputs[n:].flatten(), last.flatten()]
    got, expected = torch.cat(got), torch.cat(expected)
    assert relative_error(got.detach(), expected.detach()) < 1e-5
    direction = torch.randn_like(got)
    for a, b in zip(*(torch.autograd.grad(x, leaves, direction) for x in (got, expected)), strict=True):
        assert relative_error(a, b) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("steps", [1, 3], ids=["eager", "as for a graph"])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_come_and_go_decode_as_if_alone(kind, steps):
    rng, (work, _) = random.Random(0), table(kind)
    slots, rows = StateSlots({NAME: work.shape}, torch.device("cpu"), steps), []
    prompts = [rng.choices(range(TOKENS), k=size) for size in (0, 1, 6)]
    states = [{NAME: by_definition(work.take(torch.tensor(prompt)))[1]} if prompt else None for prompt in prompts]
    for turn in range(14):
        if turn % 5 == 0 or not rows:
            slots.resize(len(rows) + 8)
            for number in rng.choices(range(3), k=7):
                slots.append(states[number])
                rows.append(list(prompts[number]))
        slots.prepare(steps)
        for _ in range(steps):
            tokens = rng.choices(range(TOKENS), k=len(rows))
            step = work.take(torch.tensor(tokens + [0] * (steps > 1)))  # A graph also runs free slots, and runs twice.
            slots(NAME, step)
            for row, token, got in zip(rows, tokens, slots(NAME, step), strict=False):
                row.append(token)
                torch.testing.assert_close(got, by_definition(work.take(torch.tensor(row)))[0][-1], atol=1e-4, rtol=0)
            slots.advance()
        slot, back = rng.randrange(len(rows)), rng.randrange(steps)
        expected = by_definition(work.take(torch.tensor(rows[slot][: -back or None])))[1]
        torch.testing.assert_close(slots.state(slot, back)[NAME], expected, atol=1e-4, rtol=0)
        if turn == 9:
            slots.keep([False] * len(rows))
            rows.clear()
        elif turn % 2:
            slots.keep([number != slot for number in range(len(rows))])
            rows[slot] = rows[-1]
            rows.pop()
