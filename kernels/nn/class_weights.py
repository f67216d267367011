"""Weigh each example's cross-entropy by its class."""

from mesh.kernels.core.jit import F32, I32, Team, share
from mesh.kernels.core.manifest import kernel


@kernel(
    "blocks(rows * width)",
    reads={"labels": "rows", "weights": "classes"},
    writes={"losses": "rows", "gradient": "rows * width"},
)
def weigh_classes(
    team: Team, labels: I32, weights: F32, losses: F32, gradient: F32, rows: int, width: int, classes: int
) -> None:
    """In place, one multiplication an element. Every label must be below `classes`."""
    for row in share(team, rows):
        weight = weights[labels[row]]
        losses[row] *= weight
        for j in range(row * width, (row + 1) * width):
            gradient[j] *= weight
