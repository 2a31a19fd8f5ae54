"""The completion scripts, in the shells themselves."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ins", ["inspect"]),
        ("train --lora-r", ["--lora-rank"]),
        ("train --optimizer l", ["lamb"]),
        ("train --trackers w", ["wandb"]),
        ("train --data no", ["notes.jsonl"]),
    ],
)
def test_bash_completes_commands_flags_words_and_files(cli, typed, offered):
    Path("script").write_text(cli("completion", "bash"))
    Path("notes.jsonl").touch()
    words = f"COMP_WORDS=(padless {typed}); COMP_CWORD={len(typed.split())}"
    ask = f'source ./script; {words}; _shtab_padless; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash", "-c", ask], capture_output=True, text=True).stdout.split() == offered


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_reads_its_script(cli):
    Path("script").write_text(cli("completion", "zsh"))
    subprocess.run(["zsh", "-n", "script"], check=True)
    assert "--lora-rank" in Path("script").read_text()
