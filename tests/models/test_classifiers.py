"""Models with a head for labels give, in any layout, what the stock model gives for each sequence alone."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from padless.batching.assignment import BatchLayout
from padless.batching.collate import Origin, collate
from padless.batching.prefix_tree import PrefixTree
from padless.batching.sharing import Sharing
from padless.models.kinds import kind_of
from padless.models.probing.probe import probe
from padless.planning.host_batch import HostBatch
from tests import encoders, support
from tests.support import gradient, relative

SEQUENCE = transformers.AutoModelForSequenceClassification
TOKEN = transformers.AutoModelForTokenClassification
PAD = 0
SHARING = Sharing(least_prefix=1)
# The third repeats the first, the fourth is a prefix of it, and the fifth ends in two padding tokens.
SEQUENCES = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [5, 6, 7, 20, 21, 22], [5, 6, 7, 8, 9, 10, 11, 12, 13], [5, 6, 7], [9]]
ENDS_IN_PADDING = [30, PAD, 31, PAD, PAD]


def classifier(auto_class, name, **changes):
    if name in encoders.PACKED | encoders.PADDED:
        config = encoders.tiny_encoder(name, num_labels=3, **changes).config
    elif name == "albert":
        config = transformers.AlbertConfig(**encoders._SIZES, embedding_size=16, intermediate_size=48, num_labels=3)
    else:
        config = support.tiny_config(name, **{"num_labels": 3, "pad_token_id": PAD} | changes)
    torch.manual_seed(0)
    return auto_class.from_config(config, attn_implementation="eager").eval()


def host_of(sequences):
    ids = np.concatenate(sequences)
    return HostBatch(np.array([len(each) for each in sequences]), ids, np.where(ids % 2, 1, -100))


def classified(probed, batch):
    found = []
    probed.packed(batch, lambda model, batch: found.append(model.classify(batch)) or {})
    return found[0]


def probed_on(model):
    return probe(model, kind_of(model), "tiny", "fp32", BatchLayout(4096, few_sizes=True, sharing=SHARING), 64)


@pytest.mark.parametrize(
    ("auto_class", "name", "changes", "path"),
    [
        *[(SEQUENCE, name, {}, "packed") for name in ("bert", "roberta", "distilbert", "electra", "albert", "gpt2")],
        (SEQUENCE, "modernbert", {"classifier_pooling": "cls"}, "packed"),
        (SEQUENCE, "modernbert", {"classifier_pooling": "mean"}, "packed"),
        (SEQUENCE, "llama", {}, "packed"),
        (SEQUENCE, "llama", {"pad_token_id": None}, "packed"),
        (SEQUENCE, "mixtral", {"output_router_logits": True}, "packed"),
        (SEQUENCE, "deberta-v2", {}, "packed"),
        (SEQUENCE, "longformer", {}, "padded"),
        (SEQUENCE, "falcon", {}, "padded"),
        *[(TOKEN, name, {}, "packed") for name in ("bert", "modernbert", "llama")],
        (TOKEN, "deberta-v2", {}, "packed"),
        (TOKEN, "longformer", {}, "padded"),
    ],
)
@pytest.mark.usefixtures("no_grouped_modules")
def test_logits_and_gradients_are_the_stock_models(auto_class, name, changes, path):
    model = classifier(auto_class, name, **changes)
    is_causal = kind_of(model).is_causal
    sequences = [*SEQUENCES, ENDS_IN_PADDING] if is_causal else SEQUENCES
    rows = []
    for ids in map(torch.tensor, sequences):
        logits = model(input_ids=ids[None]).logits
        rows.append(logits if auto_class is SEQUENCE else logits[0, ids % 2 == 1])
    expected = torch.cat(rows)
    weights = torch.rand(expected.shape)
    (expected * weights).sum().backward()
    expected_gradient = gradient(model)

    probed = probed_on(model)
    assert probed.result.path == path, probed.result.reason
    assert probed.result.shares_prefixes == (is_causal and path == "packed"), probed.result.sharing_failure
    assert not probed.layout.one_by_one
    host = host_of(sequences)
    for tree in [None, PrefixTree.of(host, SHARING)] if probed.layout.sharing else [None]:
        logits = classified(probed, collate(host, {}, probed.layout, model.device, tree=tree))
        (logits * weights).sum().backward()
        assert relative(logits.detach(), expected.detach()) < 1e-5
        assert relative(gradient(model), expected_gradient) < 1e-5

    nothing = np.zeros(0, np.int64)
    filler = collate(HostBatch.filler(), {}, probed.layout, model.device, Origin(nothing, nothing, nothing))
    logits = classified(probed, filler)
    logits.sum().backward()
    assert logits.shape == (0, 3)
    assert not gradient(model).any()


@pytest.mark.parametrize(("name", "full_products"), [("bert", 2), ("distilbert", 4), ("llama", 3)])
def test_the_last_layer_skips_the_tokens_that_the_head_does_not_read(name, full_products):
    """`full_products` counts the hidden-by-hidden matrices that every token must still go through."""
    model = classifier(SEQUENCE, name, num_hidden_layers=1)
    probed = probed_on(model)
    flops = []
    for length in (16, 32):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            classified(probed, collate(host_of([[5] * length]), {}, BatchLayout(4096), model.device))
        counts = counter.get_flop_counts()["Global"]
        flops.append(counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0))
    assert flops[1] - flops[0] == 16 * full_products * 2 * 32 * 32
