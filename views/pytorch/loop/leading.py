"""Notice a call that stands under `if step.leader`, which a lone peer would otherwise get away with."""

import ast
import linecache
import sys
from functools import lru_cache
from traceback import walk_stack

from mesh.errors import BadValue


def require_everyone(step: object, call: str) -> None:
    for frame, line in walk_stack(sys._getframe(1)):
        code = frame.f_code
        for name, first, last in _guards(code.co_filename) if "leader" in code.co_names else ():
            if first <= line <= last and frame.f_locals.get(name, frame.f_globals.get(name)) is step:
                raise BadValue(
                    f"{code.co_filename}, line {line}: every peer must call step.{call}, "
                    f"so it cannot stand under `if {name}.leader`"
                )


@lru_cache(maxsize=64)
def _guards(file: str) -> list[tuple[str, int, int]]:
    """For each `if` that asks for NAME.leader: the name, and its branches' first and last lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [
        (node.value.id, branch.body[0].lineno, branch.end_lineno or 0)
        for branch in ast.walk(tree)
        if isinstance(branch, ast.If)
        for node in ast.walk(branch.test)
        if isinstance(node, ast.Attribute) and node.attr == "leader" and isinstance(node.value, ast.Name)
    ]
