"""A saved model's README.md. It is meant to be published, so it names files without their folders or addresses."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from padless.config.commands import TrainConfig
from padless.config.tree import Leaf, leaves
from padless.data.store.manifest import Ledger
from padless.files.urls import is_url, place_of
from padless.reports.runs import shown
from padless.reports.scores import describe_score
from padless.reports.terminal import count, harmless
from padless.version import __version__

FILES_NAMED = 5


def card(
    config: TrainConfig, pipeline_tag: str, steps: int, first_step: int, ledgers: Sequence[Ledger], stops: list[str]
) -> str:
    """All but the scores."""
    model = config.model
    head = {"library_name": "transformers", "pipeline_tag": pipeline_tag, "tags": ["padless"]}
    head |= {"base_model": model.name} if model.revision and not model.from_scratch else {}
    origin = _code(model.name if model.revision else _name(model.name))
    lines = [
        f"---\n{yaml.safe_dump(head, sort_keys=False)}---\n\n# Model card\n",
        f"{'Trained from scratch with the config of' if model.from_scratch else 'Tuned from'} {origin}"
        f"{' with LoRA' * bool(config.lora.rank)} by padless {__version__}, in a run set to {count(steps, 'step')}."
        + f" It was forked from another after step {first_step:,}; the settings below are its own." * bool(first_step)
        + f" It stops on {', '.join(map(_code, stops))}." * bool(stops),
        "\n## Data\n\n| Files | Records read | Kept | Tokens | Targets |\n|---|---|---|---|---|",
    ]
    for data, ledger in zip(config.sources or [config.data], ledgers, strict=True):
        paths = (*data.paths, *(data.target or ()))
        names = ", ".join(_code(_name(path)) for path in paths[:FILES_NAMED]) + ", ..." * (len(paths) > FILES_NAMED)
        numbers = (ledger.records_read, ledger.records_kept, ledger.tokens, ledger.targets)
        lines.append(_row(names, *("streamed" if config.plan.stream else f"{number:,}" for number in numbers)))
    lines.append("\n## Settings\n\n| Option | Value |\n|---|---|")
    lines += [
        _row(_code(leaf.flag), _code(shown(leaf.value(config))))
        for leaf in leaves(TrainConfig)
        if _is_told(leaf, config)
    ]
    return "\n".join(lines) + "\n"


def card_scores(evaluations: Sequence[dict[str, Any]], step: int) -> str:
    """Of the weights of this step, and from before training."""
    scores = [one for one in evaluations if one is evaluations[0] or one["step"] == step]
    lines = [f"- Held-out at step {one['step']:,}: {describe_score(one)}" for one in scores]
    for one in scores[-1:]:
        lines += [f"  - {_code(name)}: {describe_score(score)}" for name, score in one["sets"].items()]
        lines += [f"  - {name}: {_code(signature)}" for name, signature in one["signatures"].items()]
    return (
        f"\n## Scores\n\nThese are the weights of step {step:,}.\n\n"
        + "\n".join(lines or ["Nothing was held out."])
        + "\n"
    )


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """Return a stored card without the queries that a checkpoint of format 1 has in the names of its files."""
    for data in [options, *(options["--sources"] or ())]:
        for key in ("--data", "--target", "data", "target"):
            for url in filter(is_url, data.get(key) or ()):
                text = text.replace(PurePosixPath(url).name, _name(url))
    return text


def _is_told(leaf: Leaf, config: TrainConfig) -> bool:
    """What defines the run, and is derived or not as usual."""
    is_own = not (leaf.about.free or leaf.about.names_input or leaf.flag == "--from-checkpoint")
    return is_own and (leaf.value(config) != leaf.default or leaf.flag in ("--task", "--optimizer", "--seed"))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _name(path: str) -> str:
    return PurePosixPath(place_of(path)).name if is_url(path) else Path(path).name or path


def _code(text: str) -> str:
    """A code span, which no content can end."""
    text = harmless(text).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
