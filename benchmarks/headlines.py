"""The README's table, from the latest run of each race."""

import json
from pathlib import Path

FOLDER = Path("build/bench")
JOBS = {
    "text": "Documents",
    "chat": "Chats",
    "long": "Documents, limit 8,192",
    "lora": "Documents, LoRA",
    "bf16": "Documents, bf16",
    "masked": "Masked training",
    "translation": "Translation",
    "prepare": "Tokenizing",
}


def record(job: str, speeds: dict[str, float], memory: dict[str, float] | None = None) -> None:
    """Both are by contender, padless among them."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{job}.json").write_text(json.dumps([speeds, memory]))


def main() -> None:
    print("\n| Job | Against | padless's speed | Its memory |\n|---|---|---|---|")
    for job, title in JOBS.items():
        speeds, memory = json.loads(file.read_text()) if (file := FOLDER / f"{job}.json").exists() else ({}, None)
        for number, peer in enumerate(name for name in speeds if name != "padless"):
            share = f"{memory['padless'] / memory[peer]:.0%}" if memory else ""
            print(f"| {'' if number else title} | {peer} | {speeds['padless'] / speeds[peer]:.2f}x | {share} |")


if __name__ == "__main__":
    main()
