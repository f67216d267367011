"""A job's layers in PyTorch, as the oracle. Images stay N, H, W, C between layers, as ours do."""

import math

import torch
from torch.nn import functional as fn

LOSSES = {
    "mse": fn.mse_loss,
    "mae": fn.l1_loss,
    "bce": fn.binary_cross_entropy,
    "bce_with_logits": fn.binary_cross_entropy_with_logits,
    "cross_entropy": lambda logits, labels: fn.cross_entropy(logits.flatten(0, -2), labels.flatten().long()),
}


JOINS = ("add", "cat")


def forward(layers, weights, x, training=True, prefix="", saved=None):
    """Running statistics and power-iteration vectors in `weights` are updated as training does."""
    saved = (saved or {}) | {"input": x}
    for index, layer in enumerate(layers):
        name = prefix + layer.get("name", str(index))
        if layer["type"] == "repeat":
            for turn in range(layer["times"]):
                x = forward(layer["layers"], weights, x, training, f"{name}.{turn}.", saved)
        else:
            own = {
                key[len(name) + 1 :]: value for key, value in weights.items() if key.startswith(name + ".")
            }
            other = saved.get(str(layer.get("from")))
            x = _layer(layer, own, x if other is None or layer["type"] in JOINS else other, other, training)
        saved[str(index)] = saved[name.removeprefix(prefix)] = x
    return x


def _layer(layer, own, x, other, training):
    kind, get = layer["type"], layer.get
    if kind == "dense":
        return fn.linear(x, _normalized(layer, own, training), own.get("bias"))
    if kind in ("conv", "conv_transpose", "max_pool", "avg_pool", "lanczos"):
        return _on_images(layer, own, x.permute(0, 3, 1, 2), training).permute(0, 2, 3, 1)
    if kind == "batch_norm":
        mode, rows = get("mode", "train"), x.reshape(-1, x.shape[-1])
        running = (None, None) if mode == "compute" else (own["running_mean"], own["running_var"])
        measured = mode == "compute" or (mode == "train" and training)
        y = fn.batch_norm(rows, *running, own["weight"], own["bias"], measured, get("momentum", 0.1))
        return y.reshape(x.shape)
    if kind == "attention":
        xt, mask = x.transpose(0, 1), torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        inward = (own["in_proj_weight"], own["in_proj_bias"])
        outward = (own["out_proj.weight"], own["out_proj.bias"])
        arguments = xt, xt, xt, x.shape[2], layer["heads"], *inward, None, None, False, 0.0, *outward
        return fn.multi_head_attention_forward(*arguments, attn_mask=mask)[0].transpose(0, 1)
    if kind in ("flatten", "reshape"):
        shape, x = get("shape", [-1]), x.permute(0, 3, 1, 2) if x.dim() == 4 else x
        if len(shape) == 3:
            return x.reshape(len(x), shape[2], *shape[:2]).permute(0, 2, 3, 1)
        return x.reshape(len(x), *shape)
    return {
        "linear": lambda: x,
        "dropout": lambda: fn.dropout(x, get("p", 0.5), training),
        "logistic": x.sigmoid,
        "relu": x.relu,
        "tanh": x.tanh,
        "gelu": lambda: fn.gelu(x),
        "prelu": lambda: fn.leaky_relu(x, get("slope", 0.01)),
        "leaky_relu": lambda: fn.leaky_relu(x, get("slope", 0.2)),
        "sink": lambda: torch.where(
            x < -4, 0.01 * (x + 4), torch.where(x > 4, 1 + 0.01 * (x - 4), x / 8 + 0.5)
        ),
        "layer_norm": lambda: fn.layer_norm(x, x.shape[-1:], own["weight"], own["bias"]),
        "global_avg_pool": lambda: x.mean((1, 2)),
        "add": lambda: get("beta", 1) * x + other,
        "cat": lambda: torch.cat([x, other], -1),
        "embedding": lambda: fn.embedding(x.long(), own["weight"]),
        "position_embedding": lambda: x + own["weight"],
    }[kind]()


def _on_images(layer, own, x, training):
    kind, clamp = layer["type"], layer.get("edges") == "clamp"
    if kind == "max_pool":
        return fn.max_pool2d(x, layer.get("kernel", 2), layer.get("stride"))
    if kind == "avg_pool":
        return fn.avg_pool2d(x, layer.get("kernel", 2), layer.get("stride"))
    if kind == "lanczos":
        down, across = (lanczos_matrix(n, int(n * layer["scale"]), layer.get("a", 3)) for n in x.shape[2:])
        return down @ x @ across.T
    size, stride, weight = layer.get("kernel", 3), layer.get("stride", 1), _normalized(layer, own, training)
    if kind == "conv":
        framed = fn.pad(x, [size // 2] * 4, "replicate" if clamp else "constant")
        return fn.conv2d(framed, weight, own.get("bias"), stride)
    # With a frame wider than any tap reaches, the result is a crop of the full transposed convolution.
    framed = fn.pad(x, [size] * 4, "replicate" if clamp else "constant")
    full = fn.conv_transpose2d(framed, weight, own.get("bias"), stride)
    start = size * stride + (size - 1) // 2
    return full[:, :, start : start + stride * x.shape[2], start : start + stride * x.shape[3]]


def _normalized(layer, own, training):
    def sigma(matrix, stored):
        with torch.no_grad():
            v = fn.normalize(matrix.T @ stored, dim=0)
            u = fn.normalize(matrix @ v, dim=0)
            if training:
                stored.copy_(u)
        return u.detach() @ matrix @ v.detach()

    weight, norm = own["weight"], layer.get("norm")
    if not norm:
        return weight
    first = sigma(weight.flatten(1), own["weight_u"])
    if norm == "sn":
        return weight / first
    return weight * 1.2 / ((first + sigma(weight.transpose(0, 1).flatten(1), own["weight_u2"])) / 2)


def lanczos_matrix(length, out_length, a):
    ratio = length / out_length
    stretch, matrix = int(max(1, ratio)), torch.zeros(out_length, length, dtype=torch.float64)
    for output in range(out_length):
        centre = (output + 0.5) * ratio - 0.5
        for tap in range(1 - stretch * a, stretch * a + 1):
            z = torch.tensor((math.floor(centre) + tap - centre) / stretch, dtype=torch.float64)
            if abs(z) < a:
                matrix[output, min(max(math.floor(centre) + tap, 0), length - 1)] += z.sinc() * (z / a).sinc()
    return matrix / matrix.sum(1, keepdim=True)
