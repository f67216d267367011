"""The stated limits, and the types that enforce them."""

from typing import Annotated

from mesh.schema import Range

MAX_PEERS = 64
MAX_SHARDS = 1024
MAX_STEP = 2**62
MAX_PENDING_REQUESTS = 64
MAX_REQUEST_BYTES = 4 << 20
CHUNK_BYTES = 4 << 20
MAX_LOG_TAIL = 256
REMEMBERED_MOVES = 8
#: Of the id of a connection between devices.
TICKET_BYTES = 128
#: A call with none to compare it to is stuck after this many timeouts.
UNMEASURED_TIMEOUTS = 120
#: What kept weights may be called. It becomes a file's name.
KEPT_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"

#: Later than any step, for "no limit".
NEVER = 2**64

Rank = Annotated[int, Range(0, MAX_PEERS - 1)]
Shards = Annotated[int, Range(1, MAX_SHARDS)]
Step = Annotated[int, Range(0, MAX_STEP)]
RequestId = Annotated[str, Range(0, 64)]
Endpoint = Annotated[str, Range(0, 300)]
