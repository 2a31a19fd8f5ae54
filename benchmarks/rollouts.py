"""A loop of one's own over groups of answers, as in GRPO: through `padless.logprobs`, or by transformers alone.

Only the forward and backward passes are timed. The update that follows them lets the losses be compared.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.runs import Run
from benchmarks.workloads import LR, NO_LABEL, Sequence, token_count


def through_logprobs(run: Run, *, share_prefixes: bool) -> None:
    embedded = []  # `logprobs` does not say how many tokens it has computed.
    embeddings = run.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0].numel())):
        _train(run, partial(_by_padless, share_prefixes=share_prefixes))
    run.clock.computed_tokens = sum(embedded)


def through_transformers(run: Run) -> None:
    _train(run, _by_transformers)


def _by_padless(model, batch: list[Sequence], *, share_prefixes: bool):
    """Return the sum of the targets' log-probabilities."""
    import torch

    import padless

    sequences = [sequence["input_ids"] for sequence in batch]
    trained = [[int(label != NO_LABEL) for label in sequence["labels"]] for sequence in batch]
    return torch.cat(padless.logprobs(model, sequences, trained, share_prefixes=share_prefixes)).sum()


def _by_transformers(model, batch: list[Sequence]):
    """Return the same sum. Padding on the right needs no mask, and the prompt gets no logits."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    def padded(name: str, value: int):
        rows = [torch.tensor(sequence[name]) for sequence in batch]
        return pad_sequence(rows, batch_first=True, padding_value=value).to(model.device)

    labels = padded("labels", NO_LABEL)
    first_target = int((labels != NO_LABEL).any(0).nonzero()[0])
    kept = labels.shape[1] - first_target + 1
    logits = model(padded("input_ids", 0), use_cache=False, logits_to_keep=kept).logits[:, :-1]
    return -torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, first_target:].flatten(), reduction="sum")


def _train(run: Run, log_probability: Callable) -> None:
    import torch

    optimizer = torch.optim.AdamW(run.model.parameters(), LR, fused=True)
    (step,) = run.steps()
    step.sort(key=lambda sequence: sequence["input_ids"])  # So that the answers to a prompt lie together.
    targets = sum(label != NO_LABEL for sequence in step for label in sequence["labels"])
    run.model.train()
    run.clock.train_began()
    for start in range(0, len(step), run.setting.batch):
        loss = -log_probability(run.model, step[start : start + run.setting.batch]) / targets
        loss.backward()
    run.clock.count(token_count("causal", step))
    run.clock.step_ended()
    optimizer.step()
    optimizer.zero_grad()
