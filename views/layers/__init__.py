"""The layers that a job file can name. docs/layers.md defines them.

Imports: views.engine, views.spec.
"""

from mesh.views.layers import activations, attention, conv, dense, forks, images, norms, shapes, tokens
from mesh.views.layers.base import Layer

LAYERS: dict[str, type[Layer]] = {
    "dense": dense.Dense,
    "conv": conv.Conv,
    "conv_transpose": conv.ConvTranspose,
    "batch_norm": norms.BatchNorm,
    "layer_norm": norms.LayerNorm,
    "linear": activations.Identity,
    "logistic": activations.Logistic,
    "relu": activations.Relu,
    "tanh": activations.Tanh,
    "prelu": activations.Prelu,
    "leaky_relu": activations.LeakyRelu,
    "sink": activations.Sink,
    "gelu": activations.Gelu,
    "dropout": activations.Dropout,
    "lanczos": images.Lanczos,
    "max_pool": images.MaxPool,
    "avg_pool": images.AvgPool,
    "global_avg_pool": images.GlobalAvgPool,
    "add": forks.Add,
    "cat": forks.Cat,
    "flatten": shapes.Flatten,
    "reshape": shapes.Reshape,
    "embedding": tokens.Embedding,
    "position_embedding": tokens.PositionEmbedding,
    "attention": attention.Attention,
}
