"""Every operation at awkward shapes. `python -m tests.support.cases [DEVICE]` prints each one's digest."""

import hashlib
import json
import sys
from typing import NamedTuple

import numpy as np

from mesh.views.api import define
from tests.support.jobs import noise


class Case(NamedTuple):
    layers: list
    #: Of the batch.
    shape: tuple
    loss: str = "mse"
    vocabulary: int = 0
    spread: float = 1.0
    training: bool = True
    precision: str = "fp32"


def layer(kind, **keys):
    return {"type": kind, **{key.rstrip("_"): value for key, value in keys.items()}}


def windowed(kind):
    for edges in ("zero", "clamp"):
        for shape, filters, kernel, stride in [
            ((1, 1, 1, 1), 1, 1, 1),
            ((2, 1, 1, 3), 2, 5, 2),
            ((3, 7, 5, 3), 5, 3, 1),
            ((2, 11, 6, 4), 8, 3, 2),
            ((2, 5, 13, 2), 17, 4, 3),
            ((2, 4, 6, 8), 4, 2, 2),
            ((2, 7, 4, 5), 3, 1, 3),
            ((5, 13, 11, 16), 36, 3, 2),
            ((2, 3, 3, 68), 67, 3, 1),
        ]:
            keys = {"filters": filters, "kernel": kernel, "stride": stride, "edges": edges}
            yield f"{kind} {edges} {shape} {filters} {kernel} {stride}", Case([layer(kind, **keys)], shape)


BLOCK = [
    *(layer("layer_norm"), layer("attention", heads=2), layer("add", from_="input", name="mid")),
    *(layer("layer_norm"), layer("dense", units=24), layer("gelu"), layer("dense", units=8)),
    layer("add", from_="mid"),
]
GPT = [
    *(layer("embedding", dim=8), layer("position_embedding"), layer("repeat", times=2, layers=BLOCK)),
    *(layer("layer_norm"), layer("dense", units=11)),
]
CURVES = ("linear", "logistic", "relu", "tanh", "prelu", "leaky_relu", "sink", "gelu")
CONV, RELU = layer("conv", filters=4), layer("relu")

CASES = {
    **dict(windowed("conv")),
    **dict(windowed("conv_transpose")),
    **{f"{kind} {n}": Case([layer(kind)], (3, n), spread=7) for kind in CURVES for n in (1, 1031)},
    **{
        f"dense {shape} {units}": Case([layer("dense", units=units, bias=units != 7)], shape)
        for shape, units in [((1, 1), 1), ((3, 13), 7), ((70, 260), 132), ((9, 67, 12), 20), ((2, 1100), 3)]
    },
    **{
        f"{norm} {kind}": Case([layer(kind, norm=norm, **keys)], shape)
        for norm in ("sn", "bssn")
        for kind, keys, shape in [
            ("dense", {"units": 5}, (3, 7)),
            ("conv", {"filters": 5}, (9, 9, 7, 3)),
            ("conv_transpose", {"filters": 3, "stride": 2}, (2, 3, 4, 6)),
        ]
    },
    **{
        f"batch_norm {mode} {shape} {training}": Case(
            [layer("batch_norm", mode=mode)], shape, training=training
        )
        for mode in ("train", "compute", "inference")
        for shape, training in [((5, 1), True), ((3, 7, 11, 5), True), ((4, 3, 67), False)]
    },
    **{f"layer_norm {n}": Case([layer("layer_norm")], (3, 5, n)) for n in (1, 7, 132, 1031)},
    **{
        f"lanczos {shape} {scale}": Case([layer("lanczos", scale=scale, a=a)], shape)
        for shape, scale, a in [
            ((1, 1, 1, 1), 2, 3),
            ((2, 5, 7, 3), 4, 2),
            ((2, 6, 14, 3), 0.5, 3),
            ((1, 4, 12, 1), 0.25, 3),
        ]
    },
    **{
        f"{kind} {shape} {keys}": Case([layer(kind, **keys)], shape)
        for kind in ("max_pool", "avg_pool")
        for shape, keys in [
            ((1, 1, 1, 1), {"kernel": 1}),
            ((2, 7, 5, 3), {}),
            ((2, 8, 11, 17), {"kernel": 3, "stride": 2}),
            ((2, 9, 7, 2), {"kernel": 2, "stride": 3}),
        ]
    },
    **{
        f"attention {shape} {heads}": Case([layer("attention", heads=heads)], shape, spread=2)
        for shape, heads in [((1, 1, 1), 1), ((3, 7, 15), 3), ((2, 132, 16), 2), ((1, 1031, 2), 1)]
    },
    **{
        f"embedding {shape} {size}": Case([layer("embedding", dim=dim)], shape, vocabulary=size)
        for shape, size, dim in [((1, 1), 1, 1), ((3, 5), 7, 3), ((9, 131), 13, 133)]
    },
    "position_embedding": Case([layer("position_embedding")], (3, 5, 7)),
    "flatten": Case([layer("flatten")], (2, 3, 5, 7)),
    "reshape to an image": Case([layer("reshape", shape=[3, -1, 7])], (2, 105)),
    "reshape an image": Case(
        [layer("reshape", shape=[7, 3, 5]), layer("reshape", shape=[15, 7])], (2, 3, 5, 7)
    ),
    "add": Case(
        [CONV, RELU, CONV, layer("add", from_=0, beta=-0.3), RELU, layer("add", from_=1)], (2, 5, 3, 2)
    ),
    "cat": Case([CONV, RELU, layer("cat", from_="input"), layer("cat", from_=1), CONV], (2, 5, 3, 3)),
    "global_avg_pool": Case([layer("global_avg_pool")], (3, 7, 5, 3)),
    "projection": Case(
        [
            *(CONV, RELU, layer("conv", filters=6, stride=2), RELU),
            *(layer("conv", from_=1, filters=6, kernel=1, stride=2), layer("add", from_=3)),
        ],
        (2, 5, 7, 3),
    ),
    "fused rectifiers": Case(
        [CONV, RELU, layer("conv", filters=20, stride=2), RELU, RELU, CONV], (3, 9, 8, 1)
    ),
    "dropout in evaluation": Case([layer("dropout"), layer("tanh")], (3, 7), training=False),
    "gpt": Case(GPT, (3, 5), "cross_entropy", 11),
    **{
        f"{loss} {n}": Case([layer("linear")], (5, n), loss, spread=9)
        for loss in ("mae", "bce_with_logits")
        for n in (1, 1031)
    },
    **{f"bce {n}": Case([layer("logistic")], (5, n), "bce", spread=4) for n in (1, 1031)},
    **{
        f"cross_entropy {n}": Case([layer("linear")], (11, n), "cross_entropy", spread=9)
        for n in (1, 10, 131, 256, 1024, 1031, 4100, 12288, 13001, 16388)
    },
}
CASES |= {
    f"fixed16 {name}": case._replace(precision="fixed16")
    for name, case in {
        **{
            name: case
            for name, case in CASES.items()
            if name.startswith(("dense", "attention", "gpt", "sn "))
        },
        **{
            name: CASES[name] for kind in ("conv", "conv_transpose") for name, _ in list(windowed(kind))[1::2]
        },
        "rectifiers": Case([CONV, RELU, layer("conv", filters=20, stride=2)], (3, 9, 8, 1)),
        "dense in pieces": Case([layer("dense", units=5)], (21, 131, 3)),
        "attention with wide heads": Case([layer("attention", heads=2)], (1, 70, 144)),
        "attention with heads past 128": Case([layer("attention", heads=1)], (1, 5, 130)),
    }.items()
}
#: PyTorch draws other masks, so only the backends are compared.
UNTWINNED = {"dropout": Case([layer("dropout", p=0.3)], (7, 131))}


class Trial:
    """A case's arguments, and all that we compute from them."""

    def __init__(self, case, device="cpu"):
        options = {"vocabulary": case.vocabulary, "training": case.training, "device": device}
        options["precision"] = case.precision
        plain = define(case.layers, case.shape[1:], **options)
        scored = define(case.layers, case.shape[1:], loss=case.loss, **options)
        self.weights = {
            name: value + noise(place + 10, *value.shape, bound=0.2)
            for place, (name, value) in enumerate(plain.initial().items())
        }
        self.x = noise(1, *case.shape, bound=case.spread)
        self.x = np.floor(np.abs(self.x) * 0.999 * case.vocabulary) if case.vocabulary else self.x
        primals = *self.weights.values(), self.x
        self.output = plain(*primals)
        self.y = np.abs(noise(2, *self.output.shape))
        self.y = self.y.argmax(axis=-1) if case.loss == "cross_entropy" else self.y
        self.wrt = [name for name in self.weights if name.endswith(("weight", "bias"))] + ["x"] * (
            not case.vocabulary
        )
        self.tangents = [noise(3, *plain.layout.value(name, primals).shape) for name in self.wrt]
        self.gradients = scored.grad(self.wrt)(*primals, self.y)
        self.output_tangent = plain.jvp(self.wrt)(*primals, *self.tangents)[1]
        self.loss, self.loss_tangent = scored.jvp(self.wrt)(*primals, self.y, *self.tangents)

    def digest(self):
        results = self.output, *self.gradients, self.output_tangent, self.loss, self.loss_tangent
        return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()[:16]


def main(*device):
    digests = {name: Trial(case, *device).digest() for name, case in (CASES | UNTWINNED).items()}
    print(json.dumps(digests, indent=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
