"""A saved model's README.md. It is meant to be published, so it names files without their folders or addresses."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from padless.config.commands import TrainConfig
from padless.config.options import DataOptions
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
    """Return a model card, all but its scores. `stops` are the tokens that end generation."""
    lines = [
        f"---\n{_front_matter(config, pipeline_tag)}---\n\n# Model card\n",
        _origin(config, steps, first_step, stops),
        "\n## Data\n\n| Files | Records read | Kept | Tokens | Targets |\n|---|---|---|---|---|",
    ]
    for data, ledger in zip(config.sources or [config.data], ledgers, strict=True):
        lines.append(_data_row(data, ledger, is_streamed=config.plan.stream))
    lines.append("\n## Settings\n\n| Option | Value |\n|---|---|")
    for leaf in leaves(TrainConfig):
        if _is_listed(leaf, config):
            lines.append(_row(_code(leaf.flag), _code(shown(leaf.value(config)))))
    return "\n".join(lines) + "\n"


def _front_matter(config: TrainConfig, pipeline_tag: str) -> str:
    metadata = {"library_name": "transformers", "pipeline_tag": pipeline_tag, "tags": ["padless"]}
    if config.model.revision and not config.model.from_scratch:  # Only a model from the Hub has a revision.
        metadata["base_model"] = config.model.name
    return yaml.safe_dump(metadata, sort_keys=False)


def _origin(config: TrainConfig, steps: int, first_step: int, stops: list[str]) -> str:
    model = config.model
    text = "Trained from scratch with the config of " if model.from_scratch else "Tuned from "
    text += _code(model.name if model.revision else _name(model.name))
    if config.lora.rank:
        text += " with LoRA"
    text += f" by padless {__version__}, in a run set to {count(steps, 'step')}."
    teacher = config.distillation.teacher
    if teacher:
        text += f" Its teacher was {_code(_name(teacher))}."
    if first_step:
        text += f" It was forked from another after step {first_step:,}; the settings below are its own."
    if config.data.source_prefix:
        text += f" Begin each source with {_code(config.data.source_prefix.strip())} and a space."
    if stops:
        text += f" It stops on {', '.join(map(_code, stops))}."
    return text


def _data_row(data: DataOptions, ledger: Ledger, *, is_streamed: bool) -> str:
    paths = (*data.paths, *(data.target or ()))
    names = [_code(_name(path)) for path in paths[:FILES_NAMED]]
    if len(paths) > FILES_NAMED:
        names.append("...")
    numbers = (ledger.records_read, ledger.records_kept, ledger.tokens, ledger.targets)
    cells = ["streamed" if is_streamed else f"{number:,}" for number in numbers]
    return _row(", ".join(names), *cells)


def card_scores(evaluations: Sequence[dict[str, Any]], step: int) -> str:
    """Return a card's section of scores: those from before training, and those of this step's weights."""
    listed = [*evaluations[:1], *(later for later in evaluations[1:] if later["step"] == step)]
    lines = [f"- Held-out at step {scores['step']:,}: {describe_score(scores)}" for scores in listed]
    if listed:
        lines += [f"  - {_code(name)}: {describe_score(scores)}" for name, scores in listed[-1]["sets"].items()]
        lines += [f"  - {name}: {_code(signature)}" for name, signature in listed[-1]["signatures"].items()]
    body = "\n".join(lines) or "Nothing was held out."
    return f"\n## Scores\n\nThese are the weights of step {step:,}.\n\n{body}\n"


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """Return a stored card without the queries that a checkpoint of format 1 has in the names of its files."""
    for data in [options, *(options["--sources"] or ())]:
        for key in ("--data", "--target", "data", "target"):
            for url in filter(is_url, data.get(key) or ()):
                text = text.replace(PurePosixPath(url).name, _name(url))
    return text


def _is_listed(leaf: Leaf, config: TrainConfig) -> bool:
    """Return whether an option defines the run, names no file, and is derived or not at its default."""
    if leaf.about.free or leaf.about.names_input or leaf.flag == "--from-checkpoint":
        return False
    return leaf.value(config) != leaf.default or leaf.flag in ("--task", "--optimizer", "--seed")


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _name(path: str) -> str:
    return PurePosixPath(place_of(path)).name if is_url(path) else Path(path).name or path


def _code(text: str) -> str:
    """Return a Markdown code span, which no content can end."""
    text = harmless(text).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
