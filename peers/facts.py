"""Compare what two parties must have in common."""

from collections.abc import Mapping


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The first field that differs, in words; empty if none does."""
    for field in {**ours, **theirs}:
        if ours.get(field) != theirs.get(field):
            here, there = (facts.get(field, "the default")[:200] for facts in (ours, theirs))
            return f"{field[:100]} differs: {here} here, {there} there"
    return ""
