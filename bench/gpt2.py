"""Transformers' GPT-2 small, compiled and under bf16 autocast: `python -m bench.gpt2 SHARDS STEPS`.

Prints the tokens a second of a plain loop, and of the same loop under `join`. A shard is 16 x 1024 tokens.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from mesh.torch import join

ROWS, CONTEXT, WARM_STEPS, PLAIN_STEPS = 16, 1024, 10, 150
#: GPT-2's, padded to a multiple of 64 as tensor cores like it.
VOCABULARY = 50304


def build() -> tuple[Any, Any, Callable[[Any], Any]]:
    torch.manual_seed(0)
    calm = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, use_cache=False, **calm)).cuda()
    compiled = torch.compile(lambda ids: model(input_ids=ids, labels=ids).loss)

    def loss(batch: Any) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return compiled(batch[0])

    return model, torch.optim.AdamW(model.parameters(), 3e-4, fused=True), loss


def update(model: Any, optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def plain(tokens: Any, shards: int) -> float:
    """With its data on the device, PyTorch's quickest kernels, no reading of the loss and no checkpoint."""
    model, optimizer, loss = build()
    batches, steps = tokens.cuda().split(ROWS), PLAIN_STEPS // shards
    for number in range(WARM_STEPS + steps):
        if number == WARM_STEPS:
            started = now()
        optimizer.zero_grad()
        for shard in range(shards):
            (loss([batches[(number * shards + shard) % len(batches)]]) / shards).backward()
        update(model, optimizer)
    return steps * shards * ROWS * CONTEXT / (now() - started)


def joined(tokens: Any, shards: int, steps: int) -> float:
    model, optimizer, loss = build()
    dataset = torch.utils.data.TensorDataset(tokens)
    with tempfile.TemporaryDirectory() as out:
        for step in join(
            model,
            optimizer,
            dataset,
            batch=ROWS * shards,
            shards=shards,
            steps=WARM_STEPS + steps + 1,
            out=out,
        ):
            if step.number == WARM_STEPS:
                started = now()
            if step.number == WARM_STEPS + steps:
                ended = now()
            step.backward(loss)
            update(model, optimizer)
    return steps * shards * ROWS * CONTEXT / (ended - started)


def main(shards: int, steps: int) -> None:
    tokens = torch.randint(50257, (1024, CONTEXT), generator=torch.Generator().manual_seed(0))
    print(json.dumps({"plain loop": plain(tokens, shards), "join": joined(tokens, shards, steps)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
