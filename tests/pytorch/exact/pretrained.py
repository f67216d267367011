"""Fine-tune distilgpt2 without dropout: `python -m tests.pytorch.exact.pretrained exact|plain THREADS`."""

import json
import sys
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mesh.torch import exact
from tests.pytorch.exact.families import digest_of

NAME = "distilbert/distilgpt2"
TEXTS = [
    "Every peer adds the same gradients in the same order, and so they all agree.",
    "No wait is endless.",
]

if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    with exact() if sys.argv[1] == "exact" else nullcontext():
        model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
        tokenizer.pad_token = tokenizer.eos_token
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5), []
        for _ in range(4):
            optimizer.zero_grad()
            (loss := model(**batch, labels=labels).loss).backward()
            optimizer.step()
            losses.append(loss.item())
    print(json.dumps({"digest": digest_of(model), "losses": losses}))
