"""Recurrent layers, a step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from mesh.views.pytorch.exact.table import Way, covers

State = Sequence[Tensor]
#: Takes the gates' shares of the input and of the hidden state, and the state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(inward: Tensor, hidden: Tensor, state: State) -> State:
    enter, forget, news, leave = (inward + hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * news.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(inward: Tensor, hidden: Tensor, state: State) -> State:
    (reset, update, news), (own_reset, own_update, own_news) = inward.chunk(3, -1), hidden.chunk(3, -1)
    news = (news + (reset + own_reset).sigmoid() * own_news).tanh()
    return [news + (update + own_update).sigmoid() * (state[0] - news)]


def _direction(
    cell: Cell,
    rows: Tensor,
    sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    is_reversed: bool,
) -> tuple[Tensor, State]:
    """`rows` has each step's examples in turn, and a step has the first `sizes[step]` of them."""
    biases = weights[2:4] if has_biases else (None, None)
    steps, outputs = linear(rows, weights[0], biases[0]).split(sizes), []
    for inward in reversed(steps) if is_reversed else steps:
        count = len(inward)
        live = state if count == sizes[0] else [each[:count] for each in state]
        hidden, *rest = cell(inward, linear(live[0], weights[1], biases[1]), live)
        # An odd weight is an LSTM's projection.
        outputs.append(linear(hidden, weights[-1]) if len(weights) % 2 else hidden)
        pairs = zip((outputs[-1], *rest), state, strict=True)
        state = [new if count == sizes[0] else torch.cat([new, old[count:]]) for new, old in pairs]
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _layers(
    cell: Cell, rows: Tensor, sizes: list[int], initial: Tensor | State, weights: Sequence[Tensor],
    has_biases: bool, layers: int, rate: float, trains: bool, is_bidirectional: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    initial, directions, finals = (
        [initial] if isinstance(initial, Tensor) else initial,
        1 + is_bidirectional,
        [],
    )
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        rows, outputs = torch.dropout(rows, rate, trains) if layer else rows, []
        for place in range(layer * directions, (layer + 1) * directions):
            own, state = weights[place * each : (place + 1) * each], [part[place] for part in initial]
            output, final = _direction(cell, rows, sizes, state, own, has_biases, place % directions == 1)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, 1)
    return rows, *map(torch.stack, zip(*finals, strict=True))


def _network(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The two overloads: a packed sequence has its sizes second, and a padded one `batch_first` last."""
    if not isinstance(rest[2], bool):
        return _layers(cell, x, rest[0].tolist(), *rest[1:])
    x = x.transpose(0, 1) if rest[-1] else x
    rows, *finals = _layers(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *rest[:-1])
    out = rows.unflatten(0, x.shape[:2])
    return out.transpose(0, 1) if rest[-1] else out, *finals


def _one_step(
    cell: Cell, x: Tensor, state: Any, inward: Tensor, hidden: Tensor, *biases: Tensor | None
) -> Any:
    state, biases = [state] if isinstance(state, Tensor) else state, (*biases, None, None)
    new = cell(linear(x, inward, biases[0]), linear(state[0], hidden, biases[1]), state)
    return tuple(new) if len(new) > 1 else new[0]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda inward, hidden, _: [(inward + hidden).tanh()],
    "rnn_relu": lambda inward, hidden, _: [(inward + hidden).relu()],
}
for _name, _cell in _CELLS.items():
    covers(_name, Way.COMPOSITE)(partial(_network, _cell))
    covers(f"{_name}_cell", Way.COMPOSITE)(partial(_one_step, _cell))
