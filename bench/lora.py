"""One rank of examples/lora.py under DDP: `python -m bench.lora TEXT STEPS RANK WORLD PORT`.

For each line of input, it prints the steps a second.
"""

import json
import runpy
import sys
import time

import torch
import torch.distributed as dist

from bench.works import ROOT


def main(text: str, steps: int, rank: int, world: int, port: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    example = runpy.run_path(str(ROOT / "examples/lora.py"))
    model = torch.nn.parallel.DistributedDataParallel(
        example["build"](), gradient_as_bucket_view=True, static_graph=True
    )
    dataset, (optimizer, schedule) = example["paragraphs"](text), example["optimizer_of"](model, 10**6)
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(
        dataset, example["BATCH"] // world, sampler=sampler, collate_fn=example["pad"]
    )
    for _ in sys.stdin:
        started = time.perf_counter()
        for _number, batch in zip(range(steps), loader, strict=False):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(json.dumps({"DDP": min(steps, len(loader)) / (time.perf_counter() - started)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
