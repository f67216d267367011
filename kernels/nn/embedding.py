"""Look rows up by token id. Ids come as float32, and one outside the vocabulary gives a row of NaN."""

from mesh.kernels.core.jit import F32, NAN, F, Team, blocks, share
from mesh.kernels.core.manifest import kernel


@kernel(
    "blocks(count * blocks(width, 4))",
    reads={"ids": "count", "table": "vocabulary * width"},
    writes={"y": "count * width"},
)
def look_up(team: Team, ids: F32, table: F32, y: F32, count: int, vocabulary: int, width: int) -> None:
    for place in share(team, count):
        target = y + place * width
        if 0 <= ids[place] < vocabulary:
            row = table + int(ids[place]) * width
            for j in range(width):
                target[j] = row[j]
        else:
            for j in range(width):
                target[j] = NAN


@kernel(
    "blocks(shards * pieces * vocabulary * blocks(width, 128), 8)",
    reads={"ids": "shards * count", "g": "shards * count * width"},
    writes={"out": "shards * pieces * vocabulary * width"},
)
def collect(
    team: Team, ids: F32, g: F32, out: F32, shards: int, count: int, pieces: int, vocabulary: int, width: int
) -> None:
    """For each piece of each shard, an id's row sums the gradients at its places, from zero and in order."""
    length = blocks(count, pieces)
    for item in share(team, shards * pieces):
        table, shard, first = out + item * vocabulary * width, item // pieces, item % pieces * length
        for j in range(vocabulary * width):
            table[j] = F(0)
        for place in range(shard * count + first, shard * count + min(first + length, count)):
            if 0 <= ids[place] < vocabulary:
                row, source = table + int(ids[place]) * width, g + place * width
                for j in range(width):
                    row[j] += source[j]
