"""A run's folder: its resolved config, its metrics, its summary and its model. Rank 0 alone writes these."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from padless.config.commands import CONFIG_FORMAT, TrainConfig
from padless.config.parsing import as_tree
from padless.distributed.ranks import Team
from padless.errors import UserError, described
from padless.files.atomic import writing_to
from padless.files.folders import Folder
from padless.files.lease import is_lease_file, leased
from padless.files.ranks import local_world_size
from padless.files.strict_json import to_json
from padless.redaction import redacted
from padless.reports.run_files import CONFIG, METRICS, MODEL, RUN_FORMAT, SUMMARY, TRANSLATIONS, read_summary
from padless.training import checkpoints
from padless.training.saved_models import mark_of, models_in, replace_files
from padless.training.state import TrainerState


class RunFolder:
    def __init__(self, folder: Folder, team: Team, check_lease: Callable[..., None], earlier: dict[str, Any]) -> None:
        self.folder, self.earlier, self.hosts = folder, earlier, max(1, team.size // local_world_size())
        self.metrics_bytes = 0
        self.earlier_model: int | None = earlier.get("earlier_model")  # The step of one that is yet to be replaced.
        self._was_finished = False
        self._team, self.check_lease = team, check_lease
        self._summary: Callable[[], dict[str, Any]] = dict
        self._state, self._unwritten = TrainerState(), b""
        self._writing, self._summarising = threading.Lock(), threading.Lock()  # Against the thread that saves.

    def begin(
        self, config: TrainConfig, summary: Callable[[], dict[str, Any]], state: TrainerState, metrics_bytes: int
    ) -> None:
        """Make the folder that of a run at `state`, whose metrics then had this size."""
        self.check_lease()
        models = models_in(self.folder)
        if models and not self.earlier_model:
            self.earlier_model = self.earlier["definition"]["steps"] if self.earlier else state.step
            self._was_finished = bool(self.earlier) and MODEL in models
        self._summary, self._state = summary, state
        self._write_summary()
        tree = {"format": CONFIG_FORMAT, **redacted(as_tree(config))}
        self.folder.write(CONFIG, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).encode())
        file = self.folder.local / METRICS
        with writing_to(file), file.open("wb+" if self.folder.is_remote else "ab+") as metrics:
            if self.folder.is_remote:
                metrics.write(self.folder.read(METRICS) or b"")
            start = metrics.seek(max(0, min(metrics.tell(), metrics_bytes) - 2**16))
            self.metrics_bytes = start + metrics.read(metrics_bytes - start).rfind(b"\n") + 1  # Even if it was edited.
            metrics.truncate(self.metrics_bytes)

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        """Add a step's line to metrics.jsonl. What a full disk refuses is written with the next."""
        if not self._team.rank:
            with suppress(OSError):
                self.check_lease(ask=not self.folder.is_remote)
                self._append(to_json(metrics) + "\n")

    def record_evaluation(self) -> None:
        """Show the newest evaluation in run.json. In an object store that waits for the next checkpoint."""
        if not self._team.rank and not self.folder.is_remote:
            with suppress(OSError):
                self.check_lease(ask=True)
                self._write_summary()

    def settle(self) -> None:
        """Put the metrics and the summary beyond the reach of a crash."""
        self.check_lease()
        file = self.folder.local / METRICS
        with writing_to(file), file.open("rb+") as metrics:
            self._append("")
            os.fsync(metrics.fileno())
            if self.folder.is_remote:
                self.folder.write(METRICS, metrics.read())
        self._write_summary()

    def update_summary(self) -> None:
        """With what is no reason to fail a run that has been saved."""
        if not self._team.rank:
            with suppress(UserError, OSError):
                self.check_lease()
                self._write_summary()

    def write_translations(self, step: int, content: bytes) -> None:
        (self.folder.local / TRANSLATIONS).mkdir(exist_ok=True)
        self.folder.write(f"{TRANSLATIONS}/step-{step}.txt", content)

    def write_model(self, name: str, save: Callable[[Path], None]) -> None:
        """`MODEL` comes last, and finishes the run. Each takes the place of an earlier one only once it is whole."""
        try:
            self.settle()
            if self.folder.names(name):
                self._write_over(name, save)
            else:
                with self.folder.writing(name, last=mark_of(name)) as path:
                    save(path)
            if name == MODEL and self.earlier_model:
                self.earlier_model = None
                self._write_summary()
        except OSError as error:
            saved = checkpoints.steps_in(self.folder)
            start = f"from the checkpoint of step {saved[-1]}" if saved else "from the start, as it has no checkpoint"
            raise UserError(f"{described(error)} The run then goes on {start}.") from None

    def _write_over(self, name: str, save: Callable[[Path], None]) -> None:
        """A model of this very step is only repaired. Its weights are trusted if the summary said that it was done."""
        is_repair = self.earlier_model == self._state.step
        new = self.folder.local / f".{name}.new"
        try:
            save(new)
            replace_files(self.folder, name, new, keep_edits=is_repair, keep_weights=self._was_finished)
        except OSError as error:
            error.filename = str(self.folder.local / name)
            raise
        finally:
            shutil.rmtree(new, ignore_errors=True)

    def _append(self, line: str) -> None:
        with self._writing:
            self._unwritten += line.encode()
            self.metrics_bytes += len(line)
            with (self.folder.local / METRICS).open("rb+") as metrics:
                metrics.seek(self.metrics_bytes - len(self._unwritten))
                metrics.write(self._unwritten)
            self._unwritten = b""

    def _write_summary(self) -> None:
        summary = {
            "padless_run": RUN_FORMAT,
            **self._summary(),
            "earlier_model": self.earlier_model,
            "skipped_steps": self._state.skipped_steps,
            "evaluations": list(self._state.evaluations),
        }
        content = (to_json(redacted(summary), 2) + "\n").encode()
        with self._summarising:
            self.folder.write(SUMMARY, content)


@contextmanager
def claimed(folder: Folder, team: Team) -> Iterator[RunFolder]:
    """The folder, held against other runs. It is vacant or holds a run, whose summary, unless lost, is `earlier`."""
    checks: list[Callable[..., None]] = []
    with ExitStack() as held:

        def claim() -> dict[str, Any]:
            _earlier_run(folder)  # Before anything is written there.
            checks.append(held.enter_context(leased(folder)))
            return _earlier_run(folder)

        earlier = team.run_on_rank_zero(claim)
        team.run_on_all_ranks(lambda: _check_shared(folder))
        yield RunFolder(folder, team, checks[0] if checks else lambda: None, earlier)


def _check_shared(folder: Folder) -> None:
    if folder.is_remote:
        folder.local.mkdir(parents=True, exist_ok=True)
    elif not any(map(is_lease_file, folder.names())):
        raise UserError(f"{folder}: is another folder on each machine. Give an --out that all share, or a URL.")


def _earlier_run(folder: Folder) -> dict[str, Any]:
    if all(is_lease_file(name) or name == f".{SUMMARY}.partial" for name in folder.names()):
        return {}
    summary = read_summary(folder)
    if summary is None and not _has_traces_of_a_run(folder):
        raise UserError(f"{folder}: already holds something that is not a padless run. Choose another --out.")
    return summary or {}


def _has_traces_of_a_run(folder: Folder) -> bool:
    if any(checkpoints.MANIFEST in folder.names(checkpoints.name_of(step)) for step in checkpoints.steps_in(folder)):
        return True
    return METRICS in folder.names() and (folder.read(CONFIG) or b"").startswith(b"format: ")
