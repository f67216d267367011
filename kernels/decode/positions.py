"""Move one position's row, where only the device knows which position that is."""

from mesh.kernels.core.jit import F32, I64, Team, share
from mesh.kernels.core.manifest import kernel


@kernel("blocks(width)", reads={"table": "rows * width", "place": "1"}, writes={"row": "width"})
def take(team: Team, table: F32, place: I64, row: F32, rows: int, width: int) -> None:
    for j in share(team, width):
        row[j] = table[min(place[0], rows - 1) * width + j]


@kernel("blocks(width)", reads={"row": "width", "place": "1"}, writes={"table": "rows * width"})
def put(team: Team, row: F32, place: I64, table: F32, rows: int, width: int) -> None:
    for j in share(team, width):
        table[min(place[0], rows - 1) * width + j] = row[j]
