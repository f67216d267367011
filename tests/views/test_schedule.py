"""Each step's batch, and the two rules that cut it into shards. Stored runs' bits depend on both."""

import pytest

from mesh.views.training.schedule import BatchSchedule

# An epoch has batches of 32, 32 and 10, and a shard has room for 7 examples.
SCHEDULE = BatchSchedule(seed=1, batch=32, epoch_examples=74, shards=5, first_step=100)


def test_an_epoch_has_one_shuffle_and_each_step_its_own_noise():
    keys, starts, examples, noise = zip(*map(SCHEDULE.at, range(100, 106)), strict=True)
    assert (starts, examples) == ((0, 32, 64) * 2, (32, 32, 10) * 2)
    assert keys == (keys[0],) * 3 + (keys[3],) * 3 and keys[0] != keys[3] and len(set(noise)) == 6
    assert SCHEDULE._replace(first_step=0, shards=2).at(4) == SCHEDULE.at(104)


@pytest.mark.parametrize(
    ("step", "stretches"),
    [(101, [(32, 7), (39, 7), (46, 7), (53, 7), (60, 4)]), (102, [(64, 7), (71, 3)])],
)
def test_layers_fill_shards_in_order(step, stretches):
    cursors = [SCHEDULE.filled_in_order(step, shard) for shard in range(5)]
    assert [(c.start, min(c.examples, SCHEDULE.rows)) for c in cursors if c.examples > 0] == stretches
    assert {c.noise_key for c in cursors} == {SCHEDULE.at(step).noise_key}


@pytest.mark.parametrize(
    ("step", "stretches"),
    [(101, [(32, 6), (38, 6), (44, 7), (51, 6), (57, 7)]), (102, [(64, 5), (69, 5)])],
)
def test_pytorch_divides_a_batch_evenly_among_as_few_shards_as_hold_it(step, stretches):
    cursors = [SCHEDULE.divided_evenly(step, shard) for shard in range(5)]
    assert [(c.start, c.examples) for c in cursors if c.examples] == stretches
    assert len({c.noise_key for c in cursors}) == 5
