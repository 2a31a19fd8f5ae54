"""The README's table, from the latest run of each race: one row a job, against its fastest peer."""

import json
from pathlib import Path

FOLDER = Path("build/bench")
JOBS = {
    "tools": "Tool-calling chats",
    "system": "Chats behind one system prompt",
    "logs": "Logs of 30-call traces",
    "logprobs": "Eight answers to each prompt",
    "reasoning": "Multi-turn reasoning chats",
    "dpo": "DPO on HH",
    "dpo-ultrafeedback": "DPO on UltraFeedback",
    "reward": "A reward model on HH",
    "distillation": "Distillation",
    "classification": "Sentence classification",
    "hybrid": "A hybrid, documents",
    "hybrid-tools": "A hybrid, tool-calling chats",
    "t5": "t5-small on Multi30k",
    "text": "Documents",
    "chat": "Chats",
    "long": "Documents, limit 8,192",
    "lora": "Documents, LoRA",
    "bf16": "Documents, bf16",
    "llama-1b": "Llama 3.2 1B",
    "llama-8b-lora": "Llama 3 8B, LoRA",
    "smol": "SmolLM2-135M",
    "masked": "Masked training",
    "translation": "Translation",
    "prepare": "Tokenizing",
}
VARIANTS = {"": "", "-gpu": ", on a GPU"}


def record(job: str, speeds: dict[str, float], memory: dict[str, float] | None = None) -> None:
    """Both are by contender, padless among them."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{job}.json").write_text(json.dumps([speeds, memory]))


def row(title: str, speeds: dict[str, float], memory: dict[str, float] | None) -> str:
    peer = max(speeds.keys() - {"padless"}, key=speeds.get)
    share = f"{memory['padless'] / memory[peer]:.0%}" if memory else ""
    return f"| {title} | {peer} | {speeds['padless'] / speeds[peer]:.2f}x | {share} |"


def main() -> None:
    print("\n| Job | Fastest peer | padless's speed | Its memory |\n|---|---|---|---|")
    for suffix, variant in VARIANTS.items():
        for job, title in JOBS.items():
            file = FOLDER / f"{job}{suffix}.json"
            speeds, memory = json.loads(file.read_text()) if file.exists() else ({}, None)
            if len(speeds) > 1:
                print(row(title + variant, speeds, memory))


if __name__ == "__main__":
    main()
