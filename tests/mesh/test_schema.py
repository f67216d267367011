"""Records that can grow: unions, added fields, and the tag that covers a log's entries."""

import json
from dataclasses import dataclass, fields, replace

import pytest

from mesh import wire
from mesh.errors import BadValue
from mesh.log import ControlLog, Entry, next_tag
from mesh.ops import Op
from mesh.schema import added, parse, plain
from mesh.views.spec.card import Card
from tests.support.jobs import ROOT


@dataclass(frozen=True)
class Earlier:
    share: float | str = 0.5


@dataclass(frozen=True)
class Later(Earlier):
    epochs: int = added(0)


def test_a_union_takes_each_of_its_members_and_nothing_else():
    assert [parse(Earlier, {"share": value}).share for value in (0.25, "a.csv")] == [0.25, "a.csv"]
    for value in (None, True):
        with pytest.raises(BadValue, match=r"share must be a number.*; or share must be text"):
            parse(Earlier, {"share": value})
    assert parse(int | None, None) is None


def test_an_earlier_reader_is_refused_only_a_record_that_uses_an_added_field():
    assert parse(Earlier, plain(Later())) == Earlier()
    assert parse(Later, plain(Later(epochs=3))) == Later(epochs=3)
    with pytest.raises(BadValue, match="unknown key 'epochs'"):
        parse(Earlier, plain(Later(epochs=3)))


@pytest.mark.parametrize("out", ["1/pytorch/out", "2/out"])
def test_a_model_json_of_version_1_is_still_written_with_its_own_keys(out):
    stored = json.loads((ROOT / "tests/stored" / out / "model.json").read_text())
    assert plain(parse(Card, stored)) == stored


def test_an_entry_of_version_1_is_still_written_with_its_own_keys():
    frame = (ROOT / "tests/stored/1/frames/Beacon.bin").read_bytes()
    assert wire.pack(wire.decode(frame).tail[0]) in frame


def test_every_field_of_an_entry_changes_the_tag_even_a_new_one():
    @dataclass(frozen=True)
    class Grown(Entry):
        momentum_bits: int = added(0)

    entry = Grown(Op.SET_LR, roster=(1,), end=5)
    assert next_tag(7, entry) == next_tag(7, Entry(Op.SET_LR, roster=(1,), end=5))
    others = {"op": Op.ROSTER, "roster": (2,), "request": "r", "paused": True, "is_immediate": True}
    changed = [replace(entry, **{field.name: others.get(field.name, 2)}) for field in fields(Grown)]
    assert len({next_tag(7, each) for each in (entry, *changed)}) == 1 + len(changed)


@pytest.mark.parametrize("op", [Op.SET_LR, Op.ROSTER])
def test_a_state_outlives_only_a_later_entry_that_changes_no_bits(op):
    log = ControlLog([Entry(Op.INIT), Entry(op, step=5)])
    assert log.supports(log.tags[1], 5) and log.supports(log.tags[1], 6) == (op is Op.ROSTER)
