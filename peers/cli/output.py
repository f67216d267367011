"""How commands print results."""

import json
from typing import Any

from mesh.peers.text import printable
from mesh.snapshot import StepRange


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields))
        return
    width = max(map(len, fields))
    for key, value in fields.items():
        if key == "unaudited" and value:
            value = StepRange(*value)
        elif isinstance(value, dict):
            value = ", ".join(
                f"{name} {item:.5g}" if isinstance(item, float) else f"{name} {item}"
                for name, item in value.items()
            )
        elif isinstance(value, list):
            value = ", ".join(map(str, value))
        elif isinstance(value, float):
            value = f"{value:.7g}"
        if value not in (None, ""):
            print(printable(f"{key:<{width}}  {value}"))
