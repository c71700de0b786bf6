"""A DDP step on an MLP of 25M parameters, on two ranks: the back end "ge" against gloo.

Both models live in the same processes and take short turns. A step is the forward and backward passes and plain SGD.
"""

from __future__ import annotations

import json
import statistics
import sys
import time

from benchmarks._report import launch, report

WIDTH, LAYERS, BATCHES, TURNS, STEPS = 2048, 6, (32, 128), 5, 2


def measure() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import ge_builder.torch_backend

    dist.init_process_group(ge_builder.torch_backend.NAME)
    contenders = {}
    for name, group in {"ge": None, "gloo": dist.new_group(backend="gloo")}.items():
        torch.manual_seed(0)
        layers = nn.Sequential(*(layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
        model = nn.parallel.DistributedDataParallel(layers, process_group=group)
        contenders[name] = model, torch.optim.SGD(model.parameters(), 0.01)

    def step(name: str, batch: torch.Tensor) -> tuple[float, float]:
        """The seconds on the clock, and those of CPU that this rank used."""
        model, optimizer = contenders[name]
        dist.barrier()
        start, used = time.perf_counter(), time.process_time()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start, time.process_time() - used

    torch.manual_seed(dist.get_rank())
    medians = {}
    for rows in BATCHES:
        batch = torch.randn(rows, WIDTH)
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        for _ in range(1 + TURNS):
            for name in contenders:
                times[name] += [step(name, batch) for _ in range(STEPS)]
        medians[rows] = {name: list(map(statistics.median, zip(*times[name][STEPS:], strict=True))) for name in times}
    ours, theirs = (list(model.parameters()) for model, _ in contenders.values())
    torch.testing.assert_close(ours, theirs)
    if dist.get_rank() == 0:
        print(json.dumps(medians))
    dist.destroy_process_group()


def main() -> None:
    medians = launch(2, "benchmarks.ddp", "--rank")
    print(f"{LAYERS * WIDTH * (WIDTH + 1) / 1e6:.1f}M parameters; both back ends gave the same weights")
    ratios = []
    for rows, seconds in medians.items():
        (ours, our_cpu), (theirs, their_cpu) = seconds["ge"], seconds["gloo"]
        ratios.append(theirs / ours)
        times = f"ge {ours * 1e3:.0f} ms, gloo {theirs * 1e3:.0f} ms"
        print(f"{rows} rows a rank: {times}, {ratios[-1]:.2f}x; in CPU time {their_cpu / our_cpu:.2f}x")
    report(f"a DDP step of {BATCHES[0]} rows against gloo", ratios[0], at_least=1.2)


if __name__ == "__main__":
    measure() if "--rank" in sys.argv else main()
