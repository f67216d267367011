"""Each module adds its operators to the table."""

from mesh.views.pytorch.exact.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    indexing,
    losses,
    native,
    norms,
    products,
    random,
    recurrent,
    reductions,
    resampling,
    sorting,
)
