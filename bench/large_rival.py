"""The model of bench/large.py in PyTorch: `python -m bench.large_rival "eager float32" "compiled TF32" ...`.

Prints each variant's tokens a second. The head is padded to a multiple of 64, which tensor cores prefer.
"""

import json
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from bench.large import BATCH, CONTEXT, VOCABULARY
from bench.rival import Gpt, rate


def tokens_a_second(variant: str) -> float:
    torch.backends.cuda.matmul.allow_tf32 = "float32" not in variant
    model = Gpt(-(-VOCABULARY // 64) * 64, CONTEXT, 768, 12, 12).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    ids = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1), device="cuda")

    def loss(windows: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled="bf16" in variant):
            return fn.cross_entropy(model(windows[:, :-1]), windows[:, 1:].flatten())

    loss = torch.compile(loss) if "compiled" in variant else loss

    def step() -> None:
        optimizer.zero_grad()
        loss(ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return rate(step, "cuda", 2, 1) * BATCH * CONTEXT


if __name__ == "__main__":
    print(json.dumps({variant: tokens_a_second(variant) for variant in sys.argv[1:]}))
