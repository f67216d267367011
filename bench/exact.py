"""Train GPT-2 small or ResNet-18: `python -m bench.exact gpt2|resnet DEVICE MODE LAYOUT`.

The mode is fp32 or fixed16 for exact mode, and float32 or TF32 for plain PyTorch.
Prints the steps a second, and the most MB that the device or the process held.
"""

import json
import resource
import statistics
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
import transformers

from mesh.torch import exact

#: The examples of a step, by device.
BATCHES = {"gpt2": {"cpu": 1, "cuda": 16}, "resnet": {"cpu": 16, "cuda": 128}}
WARM_STEPS = 2


def build(work: str, device: str, layout: Any) -> tuple[Any, dict[str, Any]]:
    """Without dropout, which would keep PyTorch from its quick attention on a CPU."""
    rows = BATCHES[work][device]
    if work == "gpt2":
        settings = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
        ids = torch.randint(settings.vocab_size, (rows, 1024), device=device)
        return transformers.GPT2LMHeadModel(settings).to(device), {"input_ids": ids, "labels": ids}
    settings = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic", num_labels=1000
    )
    images = torch.randn(rows, 3, 224, 224, device=device).contiguous(memory_format=layout)
    model = transformers.ResNetForImageClassification(settings).to(device, memory_format=layout)
    return model, {"pixel_values": images, "labels": torch.randint(1000, (rows,), device=device)}


def main(work: str, device: str, mode: str, layout: str) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode == "TF32"
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    model, batch = build(work, device, getattr(torch, layout))
    optimizer, times = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
    with exact(precision=mode) if mode in ("fp32", "fixed16") else nullcontext():
        for _ in range(WARM_STEPS + (3 if device == "cpu" else 10)):
            started = time.perf_counter()
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            # A GPU answers once it has done all that came before.
            loss.item()
            times.append(time.perf_counter() - started)
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    most = torch.cuda.max_memory_allocated() if device == "cuda" else most
    print(json.dumps({"rate": 1 / statistics.median(times[WARM_STEPS:]), "memory": most / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
