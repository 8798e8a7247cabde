from random import Random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.scheduler import Scheduler
from envfarm_trainer.decoding.tiles import Layout, cut


def seen_by_each_query(tile):
    queries, keys = tile.queries.view(tile.rows, -1), tile.keys.view(tile.rows, -1)
    shape = (*queries.shape, keys.shape[1])
    visible = torch.ones(shape, dtype=torch.bool) if tile.mask is None else tile.mask[:, 0] == 0
    return {
        query: keys[row][visible[row, place]].tolist()
        for row in range(tile.rows)
        for place, query in enumerate(queries[row].tolist())
    }


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([None, None, 5, 30]), st.integers(10, 20))
def test_each_query_sees_each_key_of_its_window_once(seed, window, log_key_bytes):
    random, scheduler = Random(seed), Scheduler(capacity=1000, prefill_tokens=1000)
    contexts = [
        [token for _ in range(random.randint(1, 4)) for token in [random.randrange(2)] * 20]
        for _ in range(random.randint(1, 10))
    ]
    turns = [Completion(context, 2, random) for context in contexts]
    for chunk in scheduler.plan(turns[:-1] or turns):  # These decode, and the last one prefills.
        chunk.turn.token_ids.append(0)
    chunks = scheduler.plan(turns)
    layout = Layout(window, 1 << log_key_bytes, 1, not window, torch.float32, torch.device("cpu"))

    whole, parts = cut(chunks, layout)

    seen = {}
    for tile in parts:
        for query, keys in seen_by_each_query(tile).items():
            seen[query] = seen.get(query, []) + keys
    for tile in whole:
        seen |= seen_by_each_query(tile)
    wanted = [
        chunk.slots(0)[: position + 1][-(window or 0) :]
        for chunk in chunks
        for position in range(chunk.start, chunk.end)
    ]
    assert seen == dict(enumerate(wanted))
    written = {slot for chunk in chunks for slot in chunk.slots(0)}
    assert all(set(tile.keys.tolist()) <= written for tile in whole + parts)
