"""Try every order of events on the real agreement code. `python -m tests.support.model` runs all worlds.

An event is one of: a rank hears another's present heartbeat, a request arrives, or one of the world's faults
strikes. Each fault and request happens at most once, at any moment. Steps are left to the simulator.
"""

import copy
import functools
import itertools
import sys
from dataclasses import dataclass, replace

from mesh.control.agreement import Agreement
from mesh.control.contacts import Contacts
from mesh.control.context import Context, Settings
from mesh.control.heartbeats import Heartbeats
from mesh.control.outbox import Outbox
from mesh.control.storage import StableStorage
from mesh.log import Entry
from mesh.messages import Phase, Progress
from mesh.ops import Op
from tests.support.invariants import require_lawful_members, require_lawful_promises
from tests.support.toy import MemoryStore

PROGRESS = Progress(phase=Phase.PAUSED, step=0, frontier=0)
NEWCOMER = 100


@dataclass(frozen=True)
class World:
    peers: int
    #: Each is a rank, the name of one of Peer's methods, and its arguments.
    events: tuple
    #: The search ends where a rank has made more proposals than this.
    proposals: int = 1
    #: Events that come first, in this order.
    prologue: tuple = ()
    #: Who can hear whom after those, if not everybody everybody.
    links: tuple = ()
    #: Further ranks, with empty folders. One is admitted once a rank has been set aside for it.
    newcomers: int = 0


def hears(*pairs):
    return tuple((int(pair[0]), "hear", int(pair[1])) for pair in pairs)


WORLDS = {
    "two ops, a crash and a full disk": World(
        2, ((0, "ask", "a"), (1, "ask", "b"), (1, "fill"), (1, "crash")), 2
    ),
    "an origin that crashes or gives up": World(
        2, ((0, "ask", "a"), (1, "ask", "b"), (0, "crash"), (0, "give_up")), 2
    ),
    "two ops among three": World(3, ((0, "ask", "a"), (2, "ask", "b")), 2),
    "an op beside an eviction": World(3, ((1, "ask", "a"), (0, "evict", 2), (1, "crash"))),
    "an op whose origin is evicted": World(3, ((2, "ask", "a"), (0, "evict", 2), (0, "give_up"))),
    "an op whose origin loses its folder": World(3, ((2, "wipe"),), prologue=((2, "ask", "a"),)),
    "a newcomer that meets an evicted peer": World(
        4,
        ((2, "wipe"),),
        0,
        (
            *((3, "ask", "a"), *hears("03", "13", "23", "30", "31", "32")),
            *((0, "evict", 3), *hears("10", "20")),
        ),
        hears("01", "02", "10", "12", "21", "23", "32"),
    ),
    "two joins and a crash": World(2, ((0, "join", "a"), (1, "join", "b"), (1, "crash")), 2),
    "a lone peer's newcomer beside an op": World(
        1, ((0, "join", "a"), (0, "ask", "b"), (0, "crash"), (1, "crash"), (1, "fill")), 3, newcomers=1
    ),
    "an admission beside an op": World(
        2, ((1, "ask", "b"),), prologue=((0, "join", "a"), *hears("10", "01", "10", "01")), newcomers=1
    ),
    "an admission whose origin is evicted": World(
        2,
        ((0, "evict", 1),),
        prologue=((1, "join", "a"), *hears("01", "10", "01", "10")),
        newcomers=1,
    ),
    "both of a pair leave": World(2, ((0, "leave", "a"), (1, "leave", "b"), (0, "crash"), (1, "give_up")), 3),
    "a leave beside an op": World(3, ((2, "leave", "a"), (0, "ask", "b"))),
    "a leaver that is evicted": World(3, ((2, "leave", "a"), (0, "evict", 2))),
    "moves beside an op": World(
        2, ((0, "ask", "a"), (1, "move", "there"), (1, "move", "yonder"), (0, "move", "hither")), 2
    ),
}


class Peer:
    """Time stands still, so whoever has been heard stays live. `give_up` stands for every timeout."""

    def __init__(self, rank, world, store):
        self.settings, self.store = Settings(rank, world.peers), store
        self._ranks = range(world.peers + world.newcomers)
        self.crash()

    def crash(self):
        self.outbox, self.sent = Outbox(self), {}
        self.storage = StableStorage(self.store, self.settings.peers, self.outbox)
        context = Context(self.settings, self.storage, self.outbox)
        self.contacts = Contacts(context)
        self.contacts.meet(*self._ranks)
        self.agreement = Agreement(context, self.contacts)
        self.control = Heartbeats(context, self.contacts, self.agreement, None)

    def send(self, ranks, heartbeat):
        self.sent[ranks[0]] = self.settings.address, replace(heartbeat, sequence=0, writes=0, opened_at=0)

    buffer = backlog = None

    def wipe(self):
        self.store = MemoryStore(NEWCOMER)
        self.crash()

    def fill(self):
        self.store.full = True

    def ask(self, request):
        self.agreement.submit(Entry(Op.SET_LR, request=request), 0, False, ())

    def join(self, request):
        self.agreement.submit(Entry(Op.ROSTER, request=request, joiner=0), 0, False, ())

    def leave(self, request):
        self.agreement.submit(Entry(Op.ROSTER, request=request, leaver=1), 0, False, ())

    def move(self, address):
        self.settings = replace(self.settings, address=address, has_moved=True)
        self.crash()

    def evict(self, rank):
        self.agreement.submit(Entry(Op.ROSTER, request=f"evict {rank}"), 0, False, (rank,))

    def give_up(self):
        self.control.poll(1e9, 0, True)

    def hear(self, rank, sent):
        """From another address than we dial, it is only a call."""
        address, heartbeat = sent
        if address != self.control.book.endpoints.get(rank, ""):
            self.control.book.relocate(rank, address)
            return
        earlier = self.contacts.all[rank].heartbeat
        self.control.hear(rank, replace(heartbeat, sequence=earlier.sequence + 1 if earlier else 0), 0)

    def heartbeats(self):
        """Without the counts of writes, which only tell of backups and would set equal states apart."""
        self.outbox.news = True
        self.control.announce(lambda: PROGRESS, None, 0)
        sent, self.sent = self.sent, {}
        return sent

    def key(self):
        storage, contacts = self.storage, self.contacts.all.values()
        return (
            *(self.settings, self.store.full, self.control.evicted, storage.trouble),
            *(replace(hard_state, writes=0) for hard_state in (storage.hard_state, self.store.hard_state)),
            *(tuple(storage.log.entries), len(self.store.entries), tuple(self.agreement._pending)),
            *((contact.heartbeat and fields(contact.heartbeat), contact.objection) for contact in contacts),
        )

    def clone(self):
        storage, heard = self.storage, (contact.heartbeat for contact in self.contacts.all.values())
        constants = self.settings, storage.hard_state, self.store.hard_state, *storage.log.entries, *heard
        return copy.deepcopy(self, {id(constant): constant for constant in constants})


def fields(heartbeat):
    return tuple(
        getattr(heartbeat, name) for name in heartbeat.__slots__ if name not in ("sequence", "progress")
    )


class Search:
    """Peers' states and heartbeats are numbered, and the real code runs once for each state and event."""

    def __init__(self, world):
        self.world, self.peers, self.sent, self._numbers, self._heartbeats = world, [], [], {}, {}
        #: The ranks that have been told, in some state, that they have left.
        self.left = set()
        self.move = functools.cache(self._move)
        self._check_logs = functools.cache(self._check_logs)
        everything = (*world.prologue, *world.events)
        self.doomed = {event[2] + 1 for event in everything if event[1] == "evict"}

    def run(self):
        """Return the number of states, and the requests that were acknowledged in some of them."""
        world, ranks = self.world, range(self.world.peers + self.world.newcomers)
        links = [(rank, "hear", other) for rank, other in itertools.permutations(ranks, 2)]
        init = Entry(Op.INIT, roster=tuple(rank + 1 for rank in range(world.peers)))
        stores = [MemoryStore(rank + 1) for rank in ranks]
        for store in stores[: world.peers]:
            store.entries = [init]
        state = tuple(self._number(Peer(rank, world, stores[rank])) for rank in ranks)
        self.acknowledged = set()
        for event in (*links, *links, *world.prologue):
            state = self._after(state, event)
        most = [self.peers[number].storage.hard_state.serial + world.proposals for number in state]
        frontier, seen = [(state, world.events)], {(state, world.events)}
        while frontier:
            state, left = frontier.pop()
            for event in (*(world.links or links), *left):
                after = self._after(state, event)
                successor = after, left if event[1] == "hear" else tuple(e for e in left if e != event)
                if (
                    successor not in seen
                    and self.peers[after[event[0]]].storage.hard_state.serial <= most[event[0]]
                ):
                    seen.add(successor)
                    frontier.append(successor)
        return len(seen), self.acknowledged

    def _after(self, state, event):
        rank, name, *arguments = event
        if name == "hear":
            arguments.append(self.sent[state[arguments[0]]][rank])
        number, committed, acknowledged = self.move(state[rank], name, *arguments)
        state = (*state[:rank], number, *state[rank + 1 :])
        if committed or acknowledged:
            self._check(state, self.peers[number], committed, acknowledged)
        return state

    def _move(self, number, name, *arguments):
        peer = self.peers[number].clone()
        length = len(peer.storage.log)
        if name == "hear":
            arguments = arguments[0], self._heartbeats[arguments[1]]
        getattr(peer, name)(*arguments)
        peer.control.poll(0, 0, True)
        require_lawful_promises(peer.store.hard_state)
        self._require_that_forks_are_resolved(peer)
        own = peer.control.book.endpoints.get(peer.settings.rank, "")
        assert own == peer.settings.address, "a peer gives out an address at which it is not"
        acknowledged = [reply.id for reply in peer.outbox.replies if not reply.error]
        if peer.control.evicted and peer.storage.is_leaver:
            self.left.add(peer.settings.rank)
        peer.outbox.replies.clear()
        peer.outbox.warnings.clear()
        return self._number(peer), range(length, len(peer.storage.log)), acknowledged

    def _number(self, peer):
        number = self._numbers.setdefault(peer.key(), len(self.peers))
        if number == len(self.peers):
            self.peers.append(peer)
            self.sent.append({rank: self._heartbeat_number(b) for rank, b in peer.heartbeats().items()})
        return number

    def _heartbeat_number(self, sent):
        number = self._numbers.setdefault((sent[0], fields(sent[1])), len(self._heartbeats))
        self._heartbeats.setdefault(number, sent)
        return number

    def _check(self, state, peer, committed, acknowledged):
        peers, log = [self.peers[number] for number in state], peer.storage.log
        stores = [other.store for other in peers]
        for place in committed:
            entry = log.entries[place]
            # Where nobody else knows the entry, this peer is its origin, and has just committed it.
            if sum(other.storage.log.entries[place : place + 1] == [entry] for other in peers) == 1:
                for store in stores:
                    has_it = entry in (
                        *store.entries,
                        *(promise.entry for promise in store.hard_state.promises),
                    )
                    assert has_it or store.hard_state.identity not in entry.roster or self._is_void(peer), (
                        "an entry was committed before its whole roster had stored a promise"
                    )
        for request in acknowledged:
            self.acknowledged.add(request)
            entry = log.entries[log.index_of(request)]
            assert all(
                entry in store.entries for store in stores if store.hard_state.identity in log.roster
            ), "an op was acknowledged before every member had stored it"
        self._check_logs(frozenset(tuple(p.storage.log.entries) for p in peers if not self._is_void(p)))

    def _is_void(self, peer):
        """One that is being evicted, or is not admitted yet, may hold a commit that never counts.

        So may one whose admission is its latest entry, if that may have come from the former.
        """
        identity, log = peer.storage.hard_state.identity, peer.storage.log
        sure = log.entries[:-1] if self.doomed & set(log.roster) and len(log) > 1 else log.entries
        return identity in self.doomed or not any(identity in entry.roster for entry in sure)

    def _require_that_forks_are_resolved(self, peer):
        members = set(peer.storage.log.roster) - self.doomed
        if peer.storage.hard_state.identity in members and not peer.control.evicted:
            for contact in peer.contacts.all.values():
                is_forked = "differs" in contact.objection and contact.heartbeat.identity in members
                assert not is_forked, "a peer with a void log goes on beside a member"

    def _check_logs(self, logs):
        longest = max(logs, key=len)
        assert all(log == longest[: len(log)] for log in logs), "two members have different control logs"
        require_lawful_members(longest)


if __name__ == "__main__":
    for name in sys.argv[1:] or WORLDS:
        states, acknowledged = Search(WORLDS[name]).run()
        print(f"{name}: {states:,} states; acknowledged somewhere: {sorted(acknowledged)}", flush=True)
