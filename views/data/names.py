"""Tell which spellings are one class or one category."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from mesh.views.data.report import listing, quoted, warn
from mesh.views.spec.features import name_key

_NUMBER = re.compile(r"[-+]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})(e[-+]?\d{1,2})?", re.ASCII)
#: Up to this length, as in mW and MW, or Aa and AA, letter case may well be meant.
_SHORT = 2
_RARE = 5


def exact_key(word: str) -> str:
    """Whole numbers match however they are written. Other words keep their letter case."""
    word = unicodedata.normalize("NFKC", word).strip()
    number = Decimal(word) if _NUMBER.fullmatch(word.lower()) else None
    return str(int(number)) if number is not None and number == int(number) else word


def loose_key(word: str) -> str:
    key = name_key(exact_key(word))
    return repr(float(key)) if "." in key and _NUMBER.fullmatch(key) else key


def is_short(word: str) -> bool:
    return len(word) <= _SHORT


def group(counts: Mapping[str, int], match_case: bool | None) -> list[list[str]]:
    """The spellings of each name, the commonest first. By default, case matters in short words alone."""
    groups = defaultdict(list)
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        key = exact_key(word)
        groups[key if match_case or (match_case is None and is_short(key)) else name_key(key)].append(word)
    return sorted(groups.values(), key=lambda spellings: (name_key(spellings[0]), spellings[0]))


def places_of(words: Iterable[str], names: Sequence[str]) -> list[int]:
    """Each word's place among the names, or -1. Another letter case will do, if only one name has it."""
    exact, loose = {exact_key(name): place for place, name in enumerate(names)}, dict[str, int]()
    for place, name in enumerate(names):
        key = loose_key(name)
        loose[key] = -1 if key in loose else place
    return [exact.get(exact_key(word), loose.get(loose_key(word), -1)) for word in words]


def warn_of_near_misses(groups: Sequence[Sequence[str]], counts: Mapping[str, int], where: str) -> None:
    """A rare name that has the letters and digits of a common one is likely a slip."""
    alike = defaultdict(list)
    for spellings in groups:
        if len(letters := "".join(filter(str.isalnum, name_key(spellings[0])))) > _SHORT:
            alike[letters].append((sum(counts[word] for word in spellings), spellings[0]))
    slips = [
        f"{quoted(min(names)[1])} is not {quoted(max(names)[1])}"
        for names in alike.values()
        if _RARE * min(names)[0] <= max(names)[0]
    ]
    if slips:
        warn(f"{where}: {listing(slips)}; if one was meant for the other, correct it")
