"""`padless.pack` against TRL's `pack_dataset`, and the speed of the `Loader` alone on one core."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import padless
from benchmarks import data

HISTOGRAMS = {"wikipedia_512": 512, "squad_1_1_384": 384}
TRL_ITEMS = 1_000_000  # It moves the tokens too, so all of Wikipedia would take it 8 GB at two bytes each.


def timed(act) -> tuple[float, object]:
    seconds = []
    for _ in range(3):
        began, result = time.perf_counter(), act()
        seconds.append(time.perf_counter() - began)
    return median(seconds), result


def packing() -> None:
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    print("| Lengths | Items | Packer | Rows | Full | Seconds |\n|---|---|---|---|---|---|")
    for name, capacity in HISTOGRAMS.items():
        every = data.lengths(name)
        for sizes in [every] + [every[:TRL_ITEMS]] * (len(every) > TRL_ITEMS):
            packers = {"padless": lambda sizes=sizes, capacity=capacity: padless.pack(sizes, capacity).max() + 1}
            if len(sizes) <= TRL_ITEMS:
                ids = pa.ListArray.from_arrays(
                    np.append(0, sizes.cumsum()).astype(np.int32), np.ones(sizes.sum(), np.int16)
                )
                table = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="bench")
                for batch in (1000, 100_000, None):
                    packers[f"TRL, batches of {batch or 'all'}"] = lambda table=table, capacity=capacity, batch=batch: (
                        len(pack_dataset(table, capacity, "bfd", {"batch_size": batch}))
                    )
            for packer, act in packers.items():
                seconds, rows = timed(act)
                full = sizes.sum() / rows / capacity
                print(
                    f"| {name} | {len(sizes):,} | {packer} | {rows:,} | {full:.3%} | {seconds:.3f} |",
                    flush=True,
                )


def loading() -> None:
    """A whole epoch, planning included, with each micro-batch's labels."""
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        store = data.store_of_lengths(data.lengths("wikipedia_512", 200_000), Path(scratch))
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(f"{store.ledger.tokens:,} tokens in {len(store.manifest.shards)} shards\n")
        print("| Layout | `micro_tokens` | Tokens/s |\n|---|---|---|")
        for layout, size in (("flat", 2048), ("flat", 8192), ("flat", 32768), ("rows", 8192)):

            def epoch(layout=layout, size=size):
                loader = padless.Loader(store, max_length=512, step_tokens=2**18, micro_tokens=size, layout=layout)
                return sum(batch.labels.numel() for step in loader for batch in step)

            print(f"| {layout} | {size:,} | {store.ledger.tokens / timed(epoch)[0] / 1e6:.1f}M |", flush=True)


def main() -> None:
    parts = {"packing": packing, "loading": loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        print(f"\n### {name}\n", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
