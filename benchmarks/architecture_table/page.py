"""The manual's page of architectures. It is also where the outcomes are kept between runs."""

import re
from pathlib import Path

import transformers

from benchmarks.architecture_table import step
from benchmarks.architecture_table.step import FAMILIES, Outcome
from benchmarks.architecture_table.tiny import WINDOW
from benchmarks.rounds import markdown_table

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "architectures.md"
Outcomes = dict[tuple[str, str], Outcome]  # By family and model type.

_NOT_BUILT = "Not built:"
_INTRODUCTION = f"""# Architectures

What padless does with each text architecture of transformers {transformers.__version__}. For your own model,
[the probe](../explanation/exactness.md#the-probe) decides, and `padless verify --model NAME` shows its verdict.

This command writes the page, on a CPU:

    python -m benchmarks.architecture_table                # all of them
    python -m benchmarks.architecture_table llama4 mpnet   # these rows alone

It builds each from its default config, tiny and random, with windows, chunks and top keys of {WINDOW} tokens.
`padless.train` then takes one step of plain SGD in fp32, on seven examples of up to 70 tokens. A multimodal model is
built whole, and given text alone.

| Word | Means |
|---|---|
| Error | the relative error of the saved update, against the stock model's gradient on one example at a time |
| Wrong | that error is above {step.TOLERANCE:g}, or a weight has changed to which text gives no gradient |
| Not built | the stock model did not build at that size, or does not run as one of its family on text alone |
"""


def read(page: Path) -> Outcomes:
    outcomes: Outcomes = {}
    by_title = {f"## {family.title}": name for name, family in FAMILIES.items()}
    family = ""
    for line in page.read_text(encoding="utf-8").splitlines() if page.exists() else ():
        family = by_title.get(line, family)
        if line.startswith(_NOT_BUILT):
            outcomes |= {(family, name): Outcome(step.NOT_BUILT) for name in re.findall("`(.+?)`", line)}
        elif line.startswith("| `"):
            name, result, error, reason = (cell.strip() for cell in line.split("|")[1:-1])
            outcomes[family, name.strip("`")] = Outcome(result, reason, float(error) if error else None)
    return outcomes


def write(page: Path, outcomes: Outcomes) -> None:
    sections = []
    counts = []
    for name, family in FAMILIES.items():
        own = {each: outcomes[name, each] for each in sorted(family.model_types) if (name, each) in outcomes}
        built = {each: outcome for each, outcome in own.items() if outcome.result != step.NOT_BUILT}
        counts.append(_counts(family.title, list(own.values())))
        sections.append(f"## {family.title}")
        if built:
            sections.append(markdown_table([_row(each, outcome) for each, outcome in built.items()]))
        if len(built) < len(own):
            sections.append(f"{_NOT_BUILT} {', '.join(f'`{each}`' for each in own if each not in built)}.")
    page.write_text("\n\n".join([_INTRODUCTION.rstrip(), markdown_table(counts), *sections]) + "\n", encoding="utf-8")


def _counts(title: str, outcomes: list[Outcome]) -> dict[str, str]:
    results = [outcome.result for outcome in outcomes]
    built = len(results) - results.count(step.NOT_BUILT)
    packed = results.count(step.PACKED) + results.count(step.SHARED)
    row = {"Family": title, "Built": str(built), "Packed": f"{packed} ({packed / max(1, built):.0%})"}
    row["Of those, with shared prefixes"] = str(results.count(step.SHARED))
    others = (step.PADDED, step.REFUSED, step.WRONG, step.CRASHED, step.NOT_BUILT)
    return row | {result.capitalize(): str(results.count(result)) for result in others}


def _row(model_type: str, outcome: Outcome) -> dict[str, str]:
    return {
        "Model type": f"`{model_type}`",
        "Result": outcome.result,
        "Error": "" if outcome.error is None else f"{outcome.error:.0e}",
        "Why no better": " ".join(outcome.reason.replace("|", "/").split()),
    }
