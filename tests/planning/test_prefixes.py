import numpy as np
import pytest

from padless.planning.prefixes import sort_by_prefix


@pytest.mark.parametrize("seed", range(20))
def test_sorted_sequences_add_each_token_of_their_tree_once(seed):
    draws = np.random.default_rng(seed)
    sequences = [[]]
    for _ in range(30):
        parent = sequences[draws.integers(len(sequences))]
        suffix = draws.choice([1, 256, 70000], draws.integers(3) * draws.integers(40)).tolist()
        sequences.append(parent[: draws.integers(len(parent) + 1)] + suffix)
    lengths = np.array([len(sequence) for sequence in sequences])

    order, common = sort_by_prefix(np.concatenate(sequences).astype(np.int64), lengths)

    in_order = [sequences[number] for number in order]
    assert in_order == sorted(sequences, reverse=True)
    tree = set()
    for sequence, found in zip(in_order, common, strict=True):
        prefixes = {tuple(sequence[: end + 1]) for end in range(len(sequence))}
        assert found == len(prefixes & tree)
        tree |= prefixes
