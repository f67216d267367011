"""Keep `torch.compile` from choosing its kernels by a peer's own past.

Left alone, it compiles the first shape that it meets, tunes a graph for all others on the second, falls back
to eager code after eight, and times rival kernels. Each of those may round in another way.
"""

import logging
import sys
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from types import CodeType

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._inductor import config as inductor_config
from torch.nn import functional

from mesh.errors import BadValue

_log = logging.getLogger("mesh")
MOST_GRAPHS = 1024
_MANY_GRAPHS = 12


def compile_repeatably(device: str, undo: ExitStack) -> None:
    """Each shape gets a graph of its own, so that graph depends on the shape alone."""
    graphs: Counter[CodeType] = Counter()

    def inspect(code: CodeType, _compiled: CodeType) -> None:
        if _is_dynamic():
            raise BadValue(
                f"{code.co_name} is compiled for dynamic shapes, with kernels that suit whichever shape a "
                "peer meets first. Remove dynamic=True and mark_dynamic, and pad to a few lengths"
            )
        if device == "cuda" and not hasattr(inductor_config, "deterministic"):
            raise BadValue("on a GPU, torch.compile repeats its results only from PyTorch 2.10 on")
        graphs[code] += 1
        if graphs[code] == _MANY_GRAPHS:
            _log.warning("%s is compiled anew for each shape; pad batches to a few lengths", code.co_name)

    # PyTorch 2.6 knows the limits only by these names, and later releases keep them.
    limits = {"cache_size_limit": MOST_GRAPHS, "accumulated_cache_size_limit": MOST_GRAPHS}
    undo.enter_context(
        dynamo_config.patch(automatic_dynamic_shapes=False, fail_on_cache_limit_hit=True, **limits)
    )
    undo.enter_context(register_bytecode_hook(inspect))
    if device == "cuda":
        from mesh.views.pytorch.attention import attention

        undo.callback(
            setattr, functional, "scaled_dot_product_attention", functional.scaled_dot_product_attention
        )
        functional.scaled_dot_product_attention = attention


def _is_dynamic() -> bool:
    """For the hook. Only its caller has the graph, and so knows of `mark_dynamic`."""
    traced = getattr(sys._getframe(2).f_locals.get("tracer_output"), "output_graph", None)
    symbols = traced.shape_env.var_to_range if traced else ()
    return not dynamo_config.assume_static_by_default or any(
        symbol.name.startswith("s") for symbol in symbols
    )


def uncompiled() -> AbstractContextManager[None]:
    """For trials, whose shapes are not worth compiling."""
    stance: AbstractContextManager[None] = torch.compiler.set_stance("force_eager")
    return stance


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)
