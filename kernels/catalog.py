"""Every kernel's manifest, with the identity of each of its CUDA images."""

import hashlib
import importlib
import logging
from pathlib import Path
from typing import Any

from mesh.kernels import source_files
from mesh.kernels.core.manifest import KERNELS, Variant


def all_variants() -> list[Variant]:
    for path in source_files("*.cu"):
        names = path.with_suffix("").relative_to(Path(__file__).parent).parts
        importlib.import_module(".".join(["mesh.kernels", *names]))
    return [variant for name in sorted(KERNELS) for variant in KERNELS[name].variants()]


def describe(variants: list[Variant], arch: str) -> list[dict[str, Any]]:
    """Compiles whichever images are not cached. Without the CUDA backend, there are only the manifests."""
    manifests: list[dict[str, Any]] = [
        {
            "name": variant.name,
            "arguments": variant.kernel.layout,
            "constants": variant.settings,
            "grid": variant.kernel.grid,
            "block": variant.evaluate(variant.kernel.block),
            "reads": dict(variant.kernel.reads),
            "writes": dict(variant.kernel.writes),
        }
        for variant in variants
    ]
    try:
        from mesh.kernels.cuda import nvrtc
    except ImportError:
        logging.getLogger("mesh").warning("the images need the [cuda] extra of lockstep-mesh")
        return manifests
    for manifest, image in zip(manifests, nvrtc.images(variants, arch), strict=True):
        manifest |= {"registers": image.registers, "shared_bytes": image.shared_bytes, "arch": arch}
        manifest["sha256"] = hashlib.sha256(image.cubin).hexdigest()
    return manifests
