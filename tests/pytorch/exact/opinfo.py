"""Run PyTorch's own OpInfo samples in exact mode: `python -m tests.pytorch.exact.opinfo DEVICE MOST [OP...]`.

Values and gradients must be float64's within rounding, and have the same bytes in other layouts and on the
CPU. It takes MOST samples of each operator, and prints JSON. PyTorch's test modules change its settings
for good, so this needs a process of its own.
"""

import json
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from mesh.torch import NotExact, exact
from mesh.views.pytorch.exact import dispatch
from tests.support.emulator import emulated

#: Their results are random or are not set, or they name their storage's places. test_random.py has the first.
NO_ORACLE = (
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "exponential",
    "dropout",
    "empty",
    "resize",
)
NO_ORACLE += (
    "as_strided",
    "multi_head_attention",
    "jiterator",
    "complex",
    "cdouble",
    "cfloat",
    "chalf",
    "cauchy",
    "geometric",
)
NEED_DENSE = "view", "view_as", "view_copy", "take_along_dim"


def is_float(value):
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


def strided(x):
    """The same values, with the axes stored in reverse and gaps between."""
    store = x.new_zeros(*reversed(x.shape), 2)[..., 1]
    return store.permute(*reversed(range(x.dim()))).copy_(x) if x.dim() else store.copy_(x)


def channels_last(x):
    return x.clone(memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format)


def evaluate(op, sample, change, device="cpu"):
    """The results, and then the gradients of a fixed mixture of them."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return device if isinstance(value, str) and value == "cpu" else value
        is_changed = value.layout == torch.strided and (is_float(value) or change is not torch.Tensor.double)
        is_for_the_host = op.name == "tensor_split" and value is not sample.input
        copy = value.detach().to("cpu" if is_for_the_host else device, copy=True)
        return (change(copy) if is_changed else copy).requires_grad_(value.requires_grad)

    args, kwargs = tree_map(convert, ((sample.input, *sample.args), sample.kwargs))
    results = [each for each in tree_leaves(op(*args, **kwargs)) if each is not None]
    if device == "cuda":
        # A sample may copy to the host with non_blocking.
        torch.cuda.synchronize()
    inputs = [each for each in tree_leaves((args, kwargs)) if getattr(each, "requires_grad", False)]
    outputs = [each for each in results if getattr(each, "requires_grad", False)]
    if inputs and outputs and torch.is_grad_enabled():
        mixture = [((torch.arange(y.numel()) * 5 % 13 - 4) / 8).view(y.shape).to(y) for y in outputs]
        gradients = torch.autograd.grad(outputs, inputs, list(map(change, mixture)), allow_unused=True)
        results += [each for each in gradients if each is not None]
    return [torch.as_tensor(each).detach().cpu() for each in results]


def assert_near(ours, single, double):
    """Where float32 is too coarse for a sample, it is enough to be about as near as PyTorch's float32."""
    for one, plain, wide in zip(ours, single, double, strict=True):
        assert (one.dtype, one.shape) == (plain.dtype, plain.shape), f"{one.dtype} {one.shape}, {plain.shape}"
        if not (is_float(one) and one.numel()):
            assert one.nan_to_num().equal(plain.nan_to_num()), f"{one} is not {plain}"
            continue
        size = wide.nan_to_num(0, 0, 0).abs()
        slack = 4 * (plain - wide).nan_to_num(0, 0, 0).abs().max() + 2e-6 * size.max() + 1e-5 * size + 1e-6
        is_near = ((one - wide).abs() <= slack) | (one == plain) | (one.isnan() & plain.isnan())
        assert is_near.all(), f"{one[~is_near][:3]} is not {wide[~is_near][:3]}"


def assert_same_bytes(ours, others, where):
    for one, other in zip(ours, others, strict=True):
        if is_float(one):
            one, other = (torch.where(x.isnan(), torch.nan, x).view(torch.int32) for x in (one, other))
        assert one.nan_to_num().equal(other.nan_to_num()), f"other bytes {where}"


def check(op, sample, device):
    @exact()
    def run(layout=torch.clone, device=device):
        with emulated() if device == "emulated" else nullcontext():
            return evaluate(op, sample, layout, device.replace("emulated", "cpu"))

    ours = run()
    for layout in () if op.name in NEED_DENSE or device == "emulated" else (strided, channels_last):
        assert_same_bytes(ours, run(layout), f"when {layout.__name__}")
    if device != "emulated" and op.name not in NEED_DENSE:
        inferred = torch.inference_mode()(run)()
        assert_same_bytes(ours[: len(inferred)], inferred, "in inference mode")
    if device != "cpu":
        assert_same_bytes(ours, run(device="cpu"), "on the CPU")
    single = evaluate(op, sample, torch.clone)
    has_type = any(isinstance(each, torch.dtype) for each in (*sample.args, *sample.kwargs.values()))
    assert_near(ours, single, single if has_type else evaluate(op, sample, torch.Tensor.double))


def is_random(op, sample):
    return op.name.endswith("attention") and (sample.kwargs.get("dropout_p") or 0) > 0


def main(device, most, *names):
    report = {"passed": Counter(), "refused": {}, "failed": {}, "reached": set()}
    handler_of = dispatch._handler_of
    dispatch._handler_of = lambda op: seen.add(op.overloadpacket.__name__) or handler_of(op)
    for op in op_db:
        is_wanted = op.name in names if names else not any(word in op.name for word in NO_ORACLE)
        if not (is_wanted and op.supports_dtype(torch.float32, "cpu")):
            continue
        torch.manual_seed(0)
        learns = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        samples = [s for s in op.sample_inputs("cpu", torch.float32, learns) if not is_random(op, s)]
        for sample in samples[:: -(-len(samples) // int(most)) or 1]:
            try:
                seen = {op.name.rpartition(".")[2]}
                check(op, sample, device)
                report["passed"][op.full_name] += 1
                report["reached"] |= seen
            except NotExact as error:
                report["refused"][op.full_name] = str(error).partition(", at")[0].partition("cover ")[2]
            except Exception as error:
                report["failed"][op.full_name] = f"{error!r:.300} for {sample.summary():.300}"
    print(json.dumps(report, default=sorted, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Both walk the stack, which takes longer than the checks: one seeks a unittest, and one seeds each GPU.
    with (
        patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None),
        patch("torch.manual_seed", torch.default_generator.manual_seed),
        torch.backends.__allow_nonbracketed_mutation(),
    ):
        main(*sys.argv[1:])
