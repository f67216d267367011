"""Transformers' GPT-2 small under bf16 autocast, on a pair that shares one card: `--link nccl` against DDP.

One rank of DDP is `python -m bench.nccl STEPS RANK WORLD PORT`. For each line of input, it prints the tokens
a second. Our side is bench/scripts/gpt2.py.
"""

import json
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from bench.gpt2 import CONTEXT, ROWS, VOCABULARY, now, update

WARM_STEPS = 4
BUCKETS_MB = 25, 100


def build() -> tuple[Any, Any]:
    torch.manual_seed(0)
    calm = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, use_cache=False, **calm)).cuda()
    return model, torch.optim.AdamW(model.parameters(), 3e-4, fused=True)


def tokens() -> Any:
    return torch.randint(50257, (1024, CONTEXT), generator=torch.Generator().manual_seed(0))


def loss_of(model: Any, ids: Any) -> Any:
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=ids, labels=ids).loss


def ddp_rate(model: Any, optimizer: Any, bucket_mb: int, steps: int) -> float:
    """With its data on the device, PyTorch's quickest kernels, no reading of the loss and no checkpoint."""
    rank, world, batches = dist.get_rank(), dist.get_world_size(), tokens().cuda().split(ROWS)
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=bucket_mb,
        gradient_as_bucket_view=True,
        static_graph=True,
        broadcast_buffers=False,
    )
    for number in range(WARM_STEPS + steps):
        if number == WARM_STEPS:
            started = now()
        optimizer.zero_grad()
        loss_of(wrapped, batches[(number * world + rank) % len(batches)]).backward()
        update(model, optimizer)
    return float(steps * world * ROWS * CONTEXT / (now() - started))


def main(steps: int, rank: int, world: int, port: int) -> None:
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    for _ in sys.stdin:
        rates = {f"DDP, buckets of {size} MB": ddp_rate(*build(), size, steps) for size in BUCKETS_MB}
        print(json.dumps(rates), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
