"""fixed16 against TF32 on a GPT: `python -m bench.quality errors|losses DEVICE IDS.npy`.

The file has the token ids of a real text. `errors` gives each gradient's error against float64, for a new
model or for the pretrained one that a fourth argument names. `losses` trains with three seeds.
"""

import copy
import math
import statistics
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import transformers

from mesh.torch import exact
from tests.support.tf32 import tf32

CONTEXT, BATCH, STEPS = 256, 32, 700


def build(seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"n_embd": 384, "n_head": 6, "n_layer": 6, "n_positions": CONTEXT}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, use_cache=False))


def arithmetic(name: str, device: str) -> AbstractContextManager[None]:
    mode: AbstractContextManager[None] = exact(precision="fixed16") if name == "fixed16" else tf32(device)
    return mode


def errors(device: str, windows: Any, pretrained: str = "") -> None:
    """Each is the root mean square over 8 batches of 2 windows."""
    model = (transformers.AutoModelForCausalLM.from_pretrained(pretrained) if pretrained else build(0)).eval()
    wide, model = copy.deepcopy(model).to(device, torch.float64), model.to(device)
    names = [name for name, _ in model.named_parameters()]

    def gradients(module: Any, ids: Any) -> Any:
        logits = module(ids[:, :-1]).logits.flatten(0, 1)
        return torch.autograd.grad(
            torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()), [*module.parameters()]
        )

    squares = {name: np.zeros(len(names)) for name in ("fixed16", "TF32")}
    for ids in windows[:16].split(2):
        right = gradients(wide, ids)
        for name, total in squares.items():
            with arithmetic(name, device):
                found = gradients(model, ids)
            total += [float((a - b).norm() / b.norm()) ** 2 / 8 for a, b in zip(found, right, strict=True)]
    for name, total in squares.items():
        print(f"{name}: median {np.sqrt(np.median(total)):.1e}, worst {np.sqrt(total.max()):.1e}")
    ratios = np.sqrt(squares["fixed16"] / squares["TF32"])
    worst = f"worst {ratios.max():.2f} for {names[ratios.argmax()]}"
    print(f"fixed16 / TF32: median {np.median(ratios):.2f}, {worst}")


def losses(device: str, windows: Any) -> None:
    held, rest = windows[::40], windows[torch.arange(len(windows)) % 40 != 0]
    for seed in range(3):
        for name in ("fixed16", "TF32"):
            model = build(seed).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
            batches = rest[torch.randint(len(rest), (STEPS, BATCH))][..., :-1]
            with arithmetic(name, device):
                for step, ids in enumerate(batches):
                    factor = min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
                    optimizer.param_groups[0]["lr"] = 1e-3 * factor
                    optimizer.zero_grad()
                    model(ids, labels=ids).loss.backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
            with torch.no_grad():
                score = statistics.mean(model(ids, labels=ids).loss.item() for ids in held[:, None, :-1])
            print(f"seed {seed}, {name}: held-out loss {score:.4f}", flush=True)


if __name__ == "__main__":
    task, where, file, *more = sys.argv[1:]
    tokens = torch.tensor(np.load(file).astype(np.int64), device=where).unfold(0, CONTEXT + 1, CONTEXT)
    errors(where, tokens, *more) if task == "errors" else losses(where, tokens)
