"""The head alone at a large vocabulary: time and memory of one loss and its gradients."""

import resource
import sys
import time

from padless.cli.tuning import tune_process

VOCABULARY, HIDDEN, TARGETS = 256_000, 576, 2048
HEADS = ("padless", "torch linear_cross_entropy, chunked", "stock logits")


def run(head: str, precision: str, device: str, vocabulary: int) -> dict | None:
    """None if this torch lacks the head."""
    tune_process(device)
    import torch
    import torch.nn.functional as F

    from padless.nn.head import LinearHead, chunked_cross_entropy

    if head == HEADS[1] and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        return None
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.manual_seed(0)
    weight = torch.empty(vocabulary, HIDDEN, device=device).normal_(std=0.02).requires_grad_()
    hidden = torch.randn(TARGETS, HIDDEN, device=device, requires_grad=True)
    targets = torch.randint(vocabulary, (TARGETS,), device=device)

    def peak():
        if device == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def loss():
        if head == "padless":
            return chunked_cross_entropy(hidden, targets, LinearHead(weight, dtype=dtype)).total
        if head == "stock logits":
            return F.cross_entropy((hidden.to(dtype) @ weight.to(dtype).T).float(), targets, reduction="sum")
        options = torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), targets, reduction="sum", options=options)

    before = peak()
    for _ in range(3 if device == "cuda" else 1):
        weight.grad, started = None, time.perf_counter()
        total = loss()
        total.backward()
        mean = total.item() / TARGETS
    return {"seconds": time.perf_counter() - started, "memory": peak() - before, "loss": mean}
