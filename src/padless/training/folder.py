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
from padless.training import checkpoints, memory_note
from padless.training.saved_models import mark_of, models_in, replace_files
from padless.training.state import TrainerState

_TAIL_BYTES = 2**16  # Of metrics.jsonl, in which the end of its last whole line is looked for.


class RunFolder:
    """Writes into a folder that `claimed` holds. `earlier` is the summary that was there, or else is empty."""

    def __init__(self, folder: Folder, team: Team, check_lease: Callable[..., None], earlier: dict[str, Any]) -> None:
        self.folder = folder
        self.earlier = earlier
        self.check_lease = check_lease
        self.hosts = max(1, team.size // local_world_size())
        self.metrics_bytes = 0
        self.earlier_model: int | None = earlier.get("earlier_model")  # The step of one that is yet to be replaced.
        self._team = team
        self._was_finished = False
        self._summary: Callable[[], dict[str, Any]] = dict
        self._state = TrainerState()
        self._unwritten = b""  # Lines of metrics.jsonl that a full disk refused.
        # The thread that saves checkpoints writes both files too.
        self._metrics_lock = threading.Lock()
        self._summary_lock = threading.Lock()

    def begin(
        self, config: TrainConfig, summary: Callable[[], dict[str, Any]], state: TrainerState, metrics_bytes: int
    ) -> None:
        """Make the folder that of a run at `state`, whose metrics then had this size."""
        self.check_lease()
        models = models_in(self.folder)
        if models and not self.earlier_model:
            self.earlier_model = self.earlier["definition"]["steps"] if self.earlier else state.step
            self._was_finished = bool(self.earlier) and MODEL in models
        self._summary = summary
        self._state = state
        self._write_summary()
        tree = {"format": CONFIG_FORMAT, **redacted(as_tree(config))}
        self.folder.write(CONFIG, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).encode())
        self._truncate_metrics(metrics_bytes)

    def _truncate_metrics(self, size: int) -> None:
        """Cut metrics.jsonl to its whole lines within `size` bytes. If it was edited, no line may end just there."""
        file = self.folder.local / METRICS
        with writing_to(file), file.open("wb+" if self.folder.is_remote else "ab+") as metrics:
            if self.folder.is_remote:
                metrics.write(self.folder.read(METRICS) or b"")
            tail_start = metrics.seek(max(0, min(metrics.tell(), size) - _TAIL_BYTES))
            tail = metrics.read(size - tail_start)
            self.metrics_bytes = tail_start + tail.rfind(b"\n") + 1
            metrics.truncate(self.metrics_bytes)

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        """Add a step's line to metrics.jsonl. What a full disk refuses is written with the next."""
        if self._team.rank == 0:
            with suppress(OSError):
                self.check_lease(ask=not self.folder.is_remote)
                self._append(to_json(metrics) + "\n")

    def record_evaluation(self) -> None:
        """Show the newest evaluation in run.json. In an object store that waits for the next checkpoint."""
        if self._team.rank == 0 and not self.folder.is_remote:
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
        """Write run.json again. A failure is ignored, as it is no reason to fail a run that has been saved."""
        if self._team.rank == 0:
            with suppress(UserError, OSError):
                self.check_lease()
                self._write_summary()

    def write_generated_texts(self, step: int, content: bytes) -> None:
        (self.folder.local / TRANSLATIONS).mkdir(exist_ok=True)
        self.folder.write(f"{TRANSLATIONS}/step-{step}.txt", content)

    def write_model(self, name: str, save: Callable[[Path], None]) -> None:
        """Save a model in the place of any earlier one, once it is whole. `MODEL` comes last, and finishes the run."""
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
        """Replace a saved model. One of this very step is only repaired, and keeps its weights if it was finished."""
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
        with self._metrics_lock:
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
        with self._summary_lock:
            self.folder.write(SUMMARY, content)


@contextmanager
def claimed(folder: Folder, team: Team) -> Iterator[RunFolder]:
    """Yield the folder, held against other runs. It must be vacant or hold a run."""
    lease_checks: list[Callable[..., None]] = []  # Only rank 0 gets one.
    with ExitStack() as held:

        def claim() -> dict[str, Any]:
            _earlier_summary(folder)  # Before anything is written there.
            lease_checks.append(held.enter_context(leased(folder)))
            return _earlier_summary(folder)

        earlier = team.run_on_rank_zero(claim)
        team.run_on_all_ranks(lambda: _check_shared(folder))
        check_lease = lease_checks[0] if lease_checks else lambda: None
        yield RunFolder(folder, team, check_lease, earlier)


def _check_shared(folder: Folder) -> None:
    if folder.is_remote:
        folder.local.mkdir(parents=True, exist_ok=True)
    elif not any(map(is_lease_file, folder.names())):
        raise UserError(f"{folder}: is another folder on each machine. Give an --out that all share, or a URL.")


def _earlier_summary(folder: Folder) -> dict[str, Any]:
    """Return the folder's run.json: empty if the folder is vacant, or if its run has lost that file."""
    if all(is_lease_file(name) or name in (f".{SUMMARY}.partial", memory_note.NAME) for name in folder.names()):
        return {}
    summary = read_summary(folder)
    if summary is None and not _has_traces_of_a_run(folder):
        raise UserError(f"{folder}: already holds something that is not a padless run. Choose another --out.")
    return summary or {}


def _has_traces_of_a_run(folder: Folder) -> bool:
    if any(checkpoints.MANIFEST in folder.names(checkpoints.name_of(step)) for step in checkpoints.steps_in(folder)):
        return True
    return METRICS in folder.names() and (folder.read(CONFIG) or b"").startswith(b"format: ")
