"""Keep other people's text from acting as commands."""

import re
from collections.abc import Mapping
from typing import Any

_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*$)")


def printable(text: str) -> str:
    """One line that a terminal only displays."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cell(text: str) -> str:
    """A CSV cell that a spreadsheet only displays."""
    return "'" * bool(_FORMULA.match(text)) + printable(text)


def printable_lines(text: str) -> str:
    """As `printable`, but newlines and tabs stay."""
    return "".join(c if c in "\n\t" else printable(c) for c in text)


def speed(steps_per_s: float) -> str:
    return f"{steps_per_s:.2g}" if steps_per_s < 10 else f"{steps_per_s:,.0f}"


def validation_line(fields: Mapping[str, Any]) -> str:
    """From the `validation` of a status."""
    value, best = ("not finite" if x is None else f"{x:.4g}" for x in (fields["value"], fields["best"]))
    line = f"validation {fields['metric']} {value} at step {fields['step']:,}"
    line += "" if fields["best_step"] is None else f"; the best is {best}, at step {fields['best_step']:,}"
    return printable(line + "; stopped early" * fields["stopped"])
