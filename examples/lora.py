"""Teach distilgpt2 the style of a text file, with LoRA. It needs Transformers and PEFT.

python examples/lora.py text.txt --out runs/lora
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from mesh.torch import init, join, model_loss

NAME, BATCH, MOST_TOKENS = "distilbert/distilgpt2", 8, 64


def build():
    torch.manual_seed(0)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapters).train()


def paragraphs(path):
    texts = [" ".join(text.split()) for text in Path(path).read_text().split("\n\n") if text.strip()]
    rows = AutoTokenizer.from_pretrained(NAME)(texts, truncation=True, max_length=MOST_TOKENS)["input_ids"]
    return [torch.tensor(row) for row in rows if len(row) > 1]


def pad(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def optimizer_of(model, steps):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    return optimizer, get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out")
    options = parser.parse_args()
    with init().main_first():  # so that one peer downloads
        model, dataset = build().to(init().device), paragraphs(options.text)
    optimizer, schedule = optimizer_of(model, options.steps)
    loss = model_loss(model)

    settings = {"batch": BATCH, "shards": 4, "steps": options.steps, "collate": pad, "out": options.out}
    for step in join(model, optimizer, dataset, state={"schedule": schedule}, **settings):
        value = step.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step.leader and step.number % 10 == 0:
            print(f"step {step.number}: loss {value:.3f}")


if __name__ == "__main__":
    main()
