"""The exhaustive search of the agreement protocol, and bugs that it must find."""

import pytest

from mesh.control.agreement import Agreement
from mesh.control.heartbeats import Heartbeats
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
    "a last member that leaves": (
        *("both of a pair leave", "every member has left"),
        *("_obstacle", "not self._staying(pending)", "False"),
    ),
    "a rank that is set aside and yet stays free": (
        *("two joins and a crash", "given out twice"),
        *("_propose", "(*roster[:rank], VACANT, *roster[rank + 1 :])", "roster"),
    ),
}


@pytest.mark.parametrize("name", WORLDS)
def test_no_order_of_events_breaks_an_invariant(name):
    world = WORLDS[name]
    _, acknowledged = (search := Search(world)).run()
    for rank, event, *arguments in world.events:
        assert event not in ("ask", "join") or arguments[0] in acknowledged
        assert event != "leave" or rank in search.left
    assert acknowledged or search.left


def test_the_search_finds_a_newcomer_that_is_not_told_of_its_void_admission(monkeypatch):
    plant(monkeypatch, Heartbeats, "_was_misled", "is_new and heartbeat", "False and heartbeat")
    with pytest.raises(AssertionError, match="void log"):
        Search(WORLDS["an admission whose origin is evicted"]).run()


@pytest.mark.parametrize("bug", BUGS)
def test_the_search_finds_a_planted_bug(monkeypatch, bug):
    world, violation, *edit = BUGS[bug]
    plant(monkeypatch, Agreement, *edit)
    with pytest.raises(AssertionError, match=violation):
        Search(WORLDS[world]).run()
