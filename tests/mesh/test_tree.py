"""The fixed tree does not depend on how shards are divided."""

from hypothesis import given
from hypothesis import strategies as st

from mesh.tree import additions, most_subtrees, share, subtrees, tiling
from tests.support.toy import combine, reduce_by_levels


@given(st.integers(1, 1024), st.integers(1, 64), st.randoms())
def test_any_division_and_any_gaps_give_the_same_fold(shards, peers, rng):
    spans = [share(shards, peers, place) for place in range(peers)]
    assert [k for span in spans for k in range(*span)] == list(range(shards))
    assert max(len(subtrees(shards, span)) for span in spans) <= most_subtrees(shards)
    known = [node for span in spans if rng.random() < 0.8 for node in subtrees(shards, span)]
    nodes = tiling(shards, known)
    assert set(known) <= set(nodes)
    values = [reduce_by_levels(list(range(*node))) for node in nodes]
    for i, j in additions(nodes):
        values[i] = combine(values[i], values[j])
    assert values[0] == reduce_by_levels(list(range(shards)))
