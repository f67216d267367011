"""A compiled GPT-2 under bf16 autocast, on ragged batches. Each peer meets the shapes in another order."""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

from mesh.torch import init, join, model_loss

device = init().device
torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=5000, n_embd=256, n_layer=1, n_head=4, use_cache=False, attn_pdrop=0)
).to(device)
compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
rows = [torch.randint(5000, (int(length),)) for length in torch.randint(5, 192, (64,))]


def pad(examples):
    labels = pad_sequence(examples, batch_first=True, padding_value=-100)
    labels = torch.nn.functional.pad(labels, (0, -labels.shape[1] % 64), value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


loss = torch.autocast(device.type, torch.bfloat16)(model_loss(compiled))
for step in join(compiled, optimizer, rows, batch=8, shards=4, steps=16, collate=pad, out=sys.argv[1]):
    step.backward(loss)
    optimizer.step()
print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
