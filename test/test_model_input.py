import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_policy

from rlkit import InputError, LocalEngine
from rlkit.engines import Generation, Request
from rlkit.engines.external.routing import Router
from rlkit.engines.local.prefix_cache import Entry, PrefixCache
from rlkit.episodes import Call, Media, ModelInput, Trace, to_rows
from rlkit.models.forward.tree import PrefixTree, common_prefix
from rlkit.tasks import Task


def showing(picture, start=2):
    return ModelInput([4, 5, 9, 9, 9, 6], (Media(start, start + 3, hashlib.sha256(picture).digest(), picture),))


CAT, DOG = showing(b"cat"), showing(b"dog")


@given(st.binary(max_size=2), st.binary(max_size=2))
def test_the_same_ids_share_a_prefix_only_up_to_different_media(one, other):
    a, b = showing(one), showing(other)
    assert common_prefix(a.key, b.key) == (6 if one == other else 2)
    assert common_prefix(a.key, ModelInput(a.ids).key) == 2
    assert a.extended([7]).starts_with(b) == (one == other)
    assert not a.starts_with(ModelInput(a.ids))


def test_the_tree_the_cache_and_the_router_keep_two_pictures_apart():
    assert len(PrefixTree([CAT.key, DOG.key, CAT.key]).tokens) == 2 + 4 + 4
    cache = PrefixCache(100)
    cache.add(Entry(CAT.key, (torch.zeros(6, 2),)))
    assert [cache.match(x.extended([7]).key)[1] for x in (CAT, DOG)] == [6, 2]
    router = Router()
    assert [router(CAT, [0, 1]), router(DOG, [1, 0]), router(CAT.extended([7]), [1, 0])] == [0, 1, 0]


def test_an_engine_of_a_text_model_refuses_media():
    with pytest.raises(InputError, match="no image processor"):
        LocalEngine(tiny_policy()).add(Request(CAT.ids, 1, media=CAT.media))


def test_calls_with_different_pictures_are_different_rows():
    calls = [Call(x, Generation([1])) for x in (CAT, DOG.extended([1, 2]), CAT.extended([1, 2]))]
    assert [row["input_media"] for row in to_rows(Trace(Task(0, None), calls=calls))] == [CAT.media, DOG.media]
