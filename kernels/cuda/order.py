"""Find which launches must wait for which, from the extents in their manifests."""

from collections.abc import Sequence

import numpy as np

from mesh.kernels.core.manifest import Launch


def prerequisites(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, the fewest earlier ones that order it after all that share a written byte with it."""
    if not launches:
        return []
    rows = [
        (index, access.tensor.address, access.tensor.address + access.size, access.is_write)
        for index, launch in enumerate(launches)
        for access in launch.accesses
    ]
    owners, starts, ends, writes = np.array(rows, np.int64).T
    result: list[list[int]] = []
    ancestors: list[int] = []
    for index in range(len(launches)):
        own = (owners == index).nonzero()[0][:, None]
        clashes = (starts < ends[own]) & (starts[own] < ends) & (writes | writes[own]) & (owners < index)
        direct, reached = [], 0
        for earlier in np.unique(owners[clashes.any(axis=0)])[::-1].tolist():
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        result.append(direct)
        ancestors.append(reached)
    return result
