"""The exhaustive search of the agreement protocol, and bugs that it must find."""

import pytest

from mesh.control.agreement import Agreement
from tests.support.invariants import plant
from tests.support.model import WORLDS, Search

#: A world in which the bug shows, what is violated, and the bug.
BUGS = {
    "a double promise": (
        *("two ops among three", "second promise"),
        *("_promise", "self._free_for(entry.roster)", "True"),
    ),
    "a promise that is not durable": (
        *("two ops, a crash and a full disk", "before its whole roster"),
        *("_promise", "storage.keep(", "storage.believe("),
    ),
    "an early acknowledgement": (
        *("two ops among three", "acknowledged before"),
        *("_receipt", "if not unconfirmed:", "if True:"),
    ),
    "a fence by rank": (
        *("a newcomer that meets an evicted peer", "different control logs"),
        *("hear", "heartbeat.identity in p.entry.roster", "heartbeat.identity != 4"),
    ),
}


@pytest.mark.parametrize("name", WORLDS)
def test_no_order_of_events_breaks_an_invariant(name):
    world = WORLDS[name]
    _, acknowledged = Search(world).run()
    for _, event, *arguments in world.events:
        assert event != "ask" or arguments[0] in acknowledged
    assert acknowledged


@pytest.mark.parametrize("bug", BUGS)
def test_the_search_finds_a_planted_bug(monkeypatch, bug):
    world, violation, *edit = BUGS[bug]
    plant(monkeypatch, Agreement, *edit)
    with pytest.raises(AssertionError, match=violation):
        Search(WORLDS[world]).run()
