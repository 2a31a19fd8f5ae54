"""`inspect`."""

from dataclasses import asdict
from typing import Any

from padless import api
from padless.config.commands import InspectConfig
from padless.files.strict_json import to_json
from padless.planning.account import Data
from padless.reports.examples import as_record, print_examples
from padless.reports.inspection import cost_rows, length_rows
from padless.reports.settings import plan_row
from padless.reports.terminal import console, labelled
from padless.training.data_sources import held_out_accounts
from padless.training.narration import data_rows

LONGEST_RUN = 100  # Tokens of an example that are shown at a stretch.
LONGEST_LISTED = 2**18  # Tokens of an example in --json. `show --json` lists them all.


def run_inspect(config: InspectConfig, *, as_json: bool = False) -> None:
    found = api.inspect(config)
    data, parts = found.data, found.data.mixture.parts
    tallies = [part.data.account.tally for part in parts]
    share = sum(tally.targets for tally in tallies) / sum(tally.tokens_planned for tally in tallies)
    overlaps = {name: data.also_trained(held) for name, held in data.held_out.items()}
    assert data.options.max_length
    if as_json:
        plan = {"steps": found.steps, "epoch_steps": data.epoch_steps, "step_tokens": data.step_tokens}
        plan |= {"max_length": data.options.max_length}
        examples = [example for part in parts for example in _examples(part.data, config.limit)]
        others = {"held_out": held_out_accounts(data, overlaps), "costs": asdict(found.costs), "examples": examples}
        print(to_json({**plan, "target_share": share, **data.account(), **others}))
        return
    rows = data_rows(data, found.tokenizer, found.steps, overlaps)
    for part in parts:
        rows += [("Source", part.name)] * bool(part.name)
        rows += length_rows(part.data.account.lengths, of_pairs=bool(part.data.store.ledger.pairs))
    rows.append(("Targets", f"{share:.1%} of the planned tokens"))
    rows.append(
        plan_row(data.options, found.tokenizer.task, config.seed, found.steps, data.step_tokens, data.epoch_steps)
    )
    if not config.model.name and not config.plan.max_length:
        rows.append(("", "a model with fewer positions lowers that limit; give --model or --max-length"))
    print(labelled(rows + cost_rows(found.costs, data.options.max_length)), end="\n\n" if config.limit else "\n")
    for part in parts:
        print_examples(
            console(), part.data.store, found.tokenizer.hf_tokenizer, _spread(part.data, config.limit), LONGEST_RUN
        )


def _spread(data: Data, limit: int) -> list[int]:
    """From all through the data, whose beginning may not be like the rest."""
    return sorted({number * len(data.store) // limit for number in range(limit)})


def _examples(data: Data, limit: int) -> list[dict[str, Any]]:
    return [{"place": data.store.place(n), **as_record(data.store, n, LONGEST_LISTED)} for n in _spread(data, limit)]
