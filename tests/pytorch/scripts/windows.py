"""A language model that draws its own windows: tied bf16 weights, checkpointed blocks, and a warm-up."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mesh.torch import init, join

device, text = init().device, torch.tensor(list(Path(__file__).read_bytes()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        # Wide enough that three peers each reduce a part.
        self.tokens, self.head = nn.Embedding(256, 96), nn.Linear(96, 256)
        self.block = nn.TransformerEncoderLayer(96, 2, 96, batch_first=True)
        self.head.weight = self.tokens.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, x):
        return self.head(checkpoint(self.block, 0.1 * self.tokens(x), self.mask, use_reentrant=False))


torch.manual_seed(0)
model = Model().to(device, torch.bfloat16)
groups = [
    {"params": [p for p in model.parameters() if (p.dim() > 1) == wide], "weight_decay": 0.1 * wide}
    for wide in (1, 0)
]
optimizer = torch.optim.NAdam(groups, 1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, done / 4))


def loss(_shard):
    rows = text.unfold(0, 9, 1)[torch.randint(len(text) - 8, (2,))].to(device)
    return nn.functional.cross_entropy(model(rows[:, :-1]).float().flatten(0, 1), rows[:, 1:].flatten())


for step in join(model, optimizer, shards=6, steps=24, state={"schedule": schedule}, out=sys.argv[1]):
    step.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
