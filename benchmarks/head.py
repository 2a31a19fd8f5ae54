"""The head alone at a large vocabulary: time and memory of one loss and its gradients."""

import time

from benchmarks.machine import Machine
from benchmarks.runs import peak_bytes
from padless.cli.tuning import tune_process

VOCABULARY = 256_000
HIDDEN = 576
TARGETS = 2048
HEADS = ("padless", "torch linear_cross_entropy, chunked", "stock logits")


def run(head: str, precision: str, device: str, vocabulary: int) -> dict | None:
    """Return its seconds, added memory and loss, or None if this torch lacks the head."""
    tune_process(device)
    import torch
    import torch.nn.functional as F

    from padless.nn.cross_entropy import chunked_cross_entropy
    from padless.nn.head import LinearHead

    if head == HEADS[1] and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        return None
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.manual_seed(0)
    weight = torch.empty(vocabulary, HIDDEN, device=device).normal_(std=0.02).requires_grad_()
    hidden = torch.randn(TARGETS, HIDDEN, device=device, requires_grad=True)
    targets = torch.randint(vocabulary, (TARGETS,), device=device)

    def loss():
        if head == "padless":
            return chunked_cross_entropy(hidden, targets, LinearHead(weight, dtype=dtype)).total
        if head == "stock logits":
            return F.cross_entropy((hidden.to(dtype) @ weight.to(dtype).T).float(), targets, reduction="sum")
        options = torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), targets, reduction="sum", options=options)

    before = peak_bytes(device)
    for _ in range(3 if device == "cuda" else 1):
        weight.grad = None
        started = time.perf_counter()
        total = loss()
        total.backward()
        mean = total.item() / TARGETS
    return {"seconds": time.perf_counter() - started, "memory": peak_bytes(device) - before, "loss": mean}


def table(machine: Machine, vocabulary: int) -> str:
    precision = "bf16" if machine.device == "cuda" else "fp32"
    lines = [
        f"{TARGETS:,} targets, width {HIDDEN}, vocabulary {vocabulary:,}, {precision}.\n",
        "| Head | Added memory | Seconds | Loss |",
        "|---|---|---|---|",
    ]
    for name in HEADS:
        row = machine.apart(run, name, precision, machine.device, vocabulary)
        if row:
            lines.append(f"| {name} | {row['memory'] / 1e9:.2f} GB | {row['seconds']:.3g} | {row['loss']:.4f} |")
    return "\n".join(lines)
