"""Send each operator the way that the table gives for it, or refuse it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from mesh.views.pytorch.exact import operators
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.formulas import apply, store
from mesh.views.pytorch.exact.layouts import are_apart
from mesh.views.pytorch.exact.operators.reductions import lengths
from mesh.views.pytorch.exact.table import RULES, Integers, Rule, Way

__all__ = ["ExactMode", "is_exact", "operators", "override_composites", "require_subnormals"]

#: Takes the mode, and the operator's arguments by place and by name.
Handler = Callable[["ExactMode", Sequence[Any], dict[str, Any]], Any]

_COMPOSITE, _CPU = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.CPU
# These compute nothing.
_HARMLESS_NAMESPACES = ("profiler", "prim")
# The tensor's method that a `_foreach_` operator stands for, where it has another name.
_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_SETTINGS = torch.dtype, torch.device
_least_normal = sys.float_info.min


class _Kind(NamedTuple):
    """As much of a tensor as decides who runs an operator."""

    dtype: torch.dtype
    layout: torch.layout
    is_meta: bool
    is_scalar: bool
    is_empty: bool


class ExactMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under this mode, so each call need not be hidden from the compiler."""
        return False

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handler_of(operator)(self, args, kwargs or {})

    def inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A handler runs with the mode taken off the stack. This puts it back for one call."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def is_exact() -> bool:
    """Whether this thread is in exact mode."""
    return any(isinstance(mode, ExactMode) for mode in _get_current_dispatch_mode_stack())


def require_subnormals() -> None:
    if not _least_normal / 2:
        raise not_covered("a thread that flushes subnormals", "Call torch.set_flush_denormal(False)")


def override_composites(library: Any) -> None:
    """Autograd would expand these before the mode sees them. Other threads go on getting PyTorch's."""

    def run(operator: Any, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        if is_exact() and _is_ours(operator, rule, args, kwargs):
            return rule.run(*args, **kwargs)
        return operator._op_dk(_COMPOSITE, *args, **kwargs)

    for packet, rule in ((getattr(torch.ops.aten, n), r) for n, r in RULES.items() if r.way is Way.COMPOSITE):
        for overload in set(packet.overloads()) - {"out"}:
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(operator := getattr(packet, overload), partial(run, operator, rule), key)


@cache
def _handler_of(operator: Any) -> Handler:
    name, schema = operator.overloadpacket.__name__, operator._schema
    if operator.namespace == "aten":
        base = next((each for each in (name, name.removesuffix("_"), name + "_") if each in RULES), "")
        # These arrive unexpanded where autograd is skipped, and may be other overloads than a rule knows.
        is_composite = operator.has_kernel_for_dispatch_key(_COMPOSITE)
        if base and (
            not is_composite or RULES[base].way is Way.COMPOSITE or operator.has_kernel_for_dispatch_key(_CPU)
        ):
            return _by_rule(operator, RULES[base], name.endswith("_"), base.endswith("_"))
        if name.startswith("_foreach_"):
            return partial(_for_each, operator, name.removeprefix("_foreach_"))
        if is_composite:
            return lambda mode, args, kwargs: mode.inside(operator._op_dk, _COMPOSITE, *args, **kwargs)
    is_view = operator.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & set(operator.tags)
    # As when a library that is being imported asks for its own version.
    is_query = not schema.arguments and not any("Tensor" in str(each.type) for each in schema.returns)
    if operator.namespace in _HARMLESS_NAMESPACES or is_query or (operator.namespace == "aten" and is_view):
        return lambda _mode, args, kwargs: operator(*args, **kwargs)
    return partial(_refuse, operator)


def _refuse(operator: Any, _mode: ExactMode, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in args):
        return operator(*args, **kwargs)
    raise not_covered(f"the operator {operator.overloadpacket}", "docs/operators.md lists those that it does")


def _by_rule(operator: Any, rule: Rule, is_in_place: bool, rule_is_in_place: bool) -> Handler:
    outs = [argument.name for argument in operator._schema.arguments if argument.is_out]
    is_inside, may_be_formula = rule.way in (Way.COMPOSED, Way.COMPOSITE), rule.way is Way.FORMULA
    needs_copy = rule_is_in_place and not is_in_place
    layout = torch.preserve_format if "put" in operator.name() else torch.contiguous_format

    def handle(mode: ExactMode, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not _is_ours(operator, rule, args, kwargs):
            return operator(*args, **kwargs)
        given = (args[0].clone(memory_format=layout), *args[1:]) if needs_copy else args
        options = {name: value for name, value in kwargs.items() if name not in outs} if outs else kwargs
        if outs and "dtype" not in options and _takes_dtype(operator):
            options["dtype"] = kwargs[outs[0]].dtype
            if not any(isinstance(each, torch.Tensor) for each in args):
                options["device"] = kwargs[outs[0]].device
        result = mode.inside(rule.run, *given, **options) if is_inside else rule.run(*given, **options)
        if result is NotImplemented:
            return operator(*args, **kwargs)
        if may_be_formula and isinstance(result, tuple):
            result = apply(*result, out=args[0] if is_in_place else None)
        if outs:
            pairs = zip((kwargs[name] for name in outs), result if len(outs) > 1 else [result], strict=True)
            written = tuple(store(out.resize_(value.shape), value) for out, value in pairs)
            return written if len(outs) > 1 else written[0]
        return store(args[0], result) if is_in_place and result is not args[0] else result

    if rule.way is Way.NATIVE and rule.floats is None:
        return lambda _mode, args, kwargs: operator(*args, **kwargs)
    return handle


@cache
def _takes_dtype(operator: Any) -> bool:
    """Whether `out` decides the result's type, as it does for sums and factories."""
    packet = operator.overloadpacket
    schemas = (getattr(packet, overload)._schema for overload in packet.overloads())
    return any(each.name == "dtype" and each.kwarg_only for schema in schemas for each in schema.arguments)


def _is_ours(operator: Any, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """False if PyTorch's own result is exact. Raises NotExact for types that the rule does not cover."""
    if rule.floats is not None:
        require_subnormals()
    kinds = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            kinds.append(_kind_of(each))
        elif type(each) is list:
            kinds += [_kind_of(item) for item in each if isinstance(item, torch.Tensor)]
        else:
            kinds.append(each if isinstance(each, _SETTINGS) else type(each))
    return _judge(operator, rule, torch.get_default_dtype(), *kinds)


def _kind_of(x: torch.Tensor) -> Any:
    return x.dtype, x.layout, x.is_meta, not x.ndim, not x.numel()


@lru_cache(maxsize=1 << 12)
def _judge(operator: Any, rule: Rule, default: torch.dtype, *kinds: Any) -> bool:
    tensors = [_Kind(*each) for each in kinds if isinstance(each, tuple)]
    devices = [each for each in kinds if isinstance(each, torch.device)]
    if devices[0].type == "meta" if devices else any(each.is_meta for each in tensors):
        return False
    if rule.floats is None:
        return True
    # Beside float32 with axes, a tensor without any counts as a number.
    has_axes = any(each.dtype is torch.float32 and not each.is_scalar for each in tensors)
    given = [each.dtype for each in tensors if not (has_axes and each.is_scalar) or each.dtype.is_complex]
    asked = [each for each in kinds if isinstance(each, torch.dtype)] + [torch.complex64] * (complex in kinds)
    floats = {dtype for dtype in given + asked if dtype.is_floating_point or dtype.is_complex}
    if not floats and rule.integers is Integers.REFUSED:
        raise not_covered(f"{operator.overloadpacket} for integers", "Convert them to float32")
    if not (floats or asked) and (rule.integers is Integers.OURS or float in kinds):
        floats = {default}
    if odd := floats - rule.floats or {each.layout for each in tensors} - {torch.strided}:
        advice = "Use dense float32 tensors, and no autocast"
        raise not_covered(f"{operator.overloadpacket} for {min(map(str, odd))}", advice)
    is_trivial = tensors and tensors[0].is_empty and torch.Tag.nondeterministic_seeded not in operator.tags
    if rule.way is Way.NATIVE or (is_trivial and rule.way is not Way.COMPOSITE):
        return False
    return bool(floats) or rule.integers is Integers.OURS


def _for_each(operator: Any, name: str, mode: ExactMode, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A `_foreach_` operator is its namesake for each tensor in turn."""
    base, count = name.rstrip("_"), len(next(each for each in args if isinstance(each, list)))
    method = _METHODS.get(base, base) + name[len(base) :]
    function = {"norm": torch.linalg.vector_norm, "pow": torch.pow}.get(
        name, getattr(torch.Tensor, method, None)
    )
    if function is None or "out" in kwargs:
        return _refuse(operator, mode, args, kwargs)
    results = _at_once(operator, base, args, kwargs)
    for place in range(len(results), count):
        own, options = [each[place] if isinstance(each, list) else each for each in args], dict(kwargs)
        if base in ("addcmul", "addcdiv") and len(own) > 3:
            value = own.pop()
            options["value"] = value[place].item() if isinstance(value, torch.Tensor) else value
        elif base == "norm" and len(own) > 2:
            options["dtype"] = own.pop()
        results.append(mode.inside(function, *own, **options))
    if not name.endswith("_"):
        return results
    # PyTorch counts on its own kernel to tell autograd of these writes.
    torch.autograd.graph.increment_version([each for each in args[0] if not each.is_inference()])
    return None


def _at_once(operator: Any, base: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The results, for what every step does with all its gradients; or else none."""
    tensors, *others = args
    operands = [] if base == "norm" else others[0] if others and isinstance(others[0], list) else others
    if kwargs or not isinstance(tensors, list) or not all(map(_is_plain, (*tensors, *operands))):
        return []
    require_subnormals()
    if base in ("add", "mul", "copy"):
        return list(operator(*args) or tensors) if are_apart((*tensors, *operands)) else []
    is_length = base == "norm" and others in ([], [2]) and len({each.device for each in tensors}) == 1
    return lengths(tensors) if is_length else []


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and _kind_of(x)[:3] == (torch.float32, torch.strided, False)
