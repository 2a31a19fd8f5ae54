"""The log-probabilities of given sequences, for a loop that makes its own data, such as one of GRPO."""

from collections.abc import Sequence, Sized
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch
from padless.batching.prefix_tree import PrefixTree
from padless.data.encoding.ready import NO_LABEL
from padless.errors import UserError, naming, warn
from padless.integrations.wrapping import Findings, Wrapped, examine, why_unshared
from padless.models.devices import HOST
from padless.models.head_hooks import forward_replaced
from padless.models.kinds import DECODER, kind_of
from padless.models.layers import positions_of
from padless.models.packed import PackedModel, Sums
from padless.planning.host_batch import HostBatch

_findings: WeakKeyDictionary[nn.Module, Findings] = WeakKeyDictionary()


def logprobs(
    model: nn.Module,
    sequences: Sequence[ArrayLike],
    trained: Sequence[ArrayLike],
    *,
    temperature: float = 1.0,
    share_prefixes: bool = True,
) -> list[Tensor]:
    """Return, for each sequence, its targets' log-probabilities: a differentiable fp32 tensor, on the model's device.

    The sequences run packed, in one forward pass, and a prefix that several have is computed once. The model is probed
    on its first call, and follows the caller's autocast and `no_grad`.

    Args:
        model: A causal language model of transformers or PEFT, which may be inside `DistributedDataParallel`.
        sequences: For each sequence, its token ids.
        trained: For each sequence, a flag for each token: true if it is a target. A first token cannot be one.
        temperature: What the logits are divided by, as in sampling.
        share_prefixes: Whether to compute common prefixes once. Under dropout, sequences share their prefix's draws.
    """
    if not temperature > 0:
        raise UserError(f"temperature is {temperature}. Give a positive number.")
    if not isinstance(sequences, Sized) or not isinstance(trained, Sized):
        raise UserError("`sequences` and `trained` must be lists: of each sequence's ids, and of its flags.")
    if len(sequences) != len(trained):
        raise UserError(f"There are {len(sequences)} sequences, and flags for {len(trained)}. Give each its flags.")
    bare = model.module if isinstance(model, DistributedDataParallel) else model
    wrapped = Wrapped(bare, _examined(bare, share_prefixes))
    if not len(sequences):
        return []
    compute = partial(_logprobs, wrapped, _host_batch(bare, sequences, trained), temperature, share_prefixes)
    if model is bare:
        return compute()
    own_forward = bare.forward

    def inside_ddp(_: None) -> list[Tensor]:  # DDP reduces the gradients only of what is computed in its own call.
        with forward_replaced(bare, own_forward):
            return compute()

    with forward_replaced(bare, inside_ddp):
        return model(None)


def _examined(model: PreTrainedModel, share_prefixes: bool) -> Findings:
    if model in _findings:
        return _findings[model]
    if hasattr(model, "config") and kind_of(model) is not DECODER:
        raise UserError(f"A {type(model).__name__} is not a causal language model. Give one to `logprobs`.")
    findings = examine(model, balance=0.0)
    if share_prefixes and findings.result.sharing_failure:
        warn(f"{why_unshared(model, findings.result)} Each sequence is computed whole instead.")
    _findings[model] = findings
    return findings


def _logprobs(wrapped: Wrapped, host: HostBatch, temperature: float, share_prefixes: bool) -> list[Tensor]:
    def of_targets(packed: PackedModel, batch: MicroBatch) -> Sums:
        return {"logprobs": packed.run(batch).token_logprobs(temperature)}

    sharing = wrapped.layout.sharing if share_prefixes else None
    target_counts = np.add.reduceat(host.labels != NO_LABEL, host.lengths.cumsum() - host.lengths)
    results: dict[int, Tensor] = {}
    for numbers in wrapped.apart(host.lengths):
        longest_first = numbers[np.argsort(-host.lengths[numbers], kind="stable")]
        part = host[longest_first]
        tree = PrefixTree.of(part, sharing) if sharing else None
        batch = collate(part, {}, wrapped.layout, HOST, tree=tree if tree and tree.shares else None)
        values = wrapped.run(batch, of_targets)["logprobs"].split(target_counts[longest_first].tolist())
        results.update(zip(longest_first.tolist(), values, strict=True))
    return [results[number] for number in range(len(results))]


def _host_batch(model: PreTrainedModel, sequences: Sequence[ArrayLike], trained: Sequence[ArrayLike]) -> HostBatch:
    vocab_size = model.config.get_text_config().vocab_size
    positions = positions_of(model) or np.inf
    all_ids = [_array(ids) for ids in sequences]
    all_flags = [_array(flags) for flags in trained]
    for number, (ids, flags) in enumerate(zip(all_ids, all_flags, strict=True)):
        with naming(f"Sequence {number}"):
            if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
                raise UserError("is not a list of token ids. Give a list of such lists, none of them empty.")
            if ids.min() < 0 or ids.max() >= vocab_size:
                raise UserError(f"has an id outside 0 to {vocab_size - 1}. Encode it with the model's tokenizer.")
            if len(ids) > positions:
                raise UserError(f"has {len(ids)} tokens, and the model {positions} positions. Shorten it.")
            if flags.shape != ids.shape or not np.isin(flags, (0, 1)).all():
                raise UserError(f"has {len(ids)} tokens. Give it as many flags, each true or false, or 1 or 0.")
            if flags[0]:
                raise UserError("has its first token flagged, which nothing predicts. Flag only later ones.")
    lengths = np.array([len(ids) for ids in all_ids])
    return HostBatch.shifted(np.concatenate(all_ids, dtype=np.int64), np.concatenate(all_flags) != 0, lengths)


def _array(values: ArrayLike) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
