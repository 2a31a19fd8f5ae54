"""Where a run's lines and its progress bar go: standard output, the logger `padless`, or a notebook."""

import html
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from padless.errors import inform, warn
from padless.files.ranks import rank
from padless.reports.terminal import Rows, console, harmless, labelled, log_rows

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_UPDATES = 0.5


class Screen(ABC):
    """Progress is a bar if `terminal` is one, and else a line now and then."""

    def __init__(self, terminal: Console) -> None:
        self._terminal = terminal
        self._bar: Progress | None = None
        self._shown_at = -math.inf

    @abstractmethod
    def say(self, text: str) -> None: ...

    def alert(self, text: str) -> None:
        """Say what the user must not miss."""
        self.say(text)

    def show_rows(self, rows: Rows) -> None:
        self.say(labelled(rows))

    def show_losses(self, sentences: Iterable[str]) -> None:
        """Point out the data that is lost, on a screen where the rows that have the same figures may go unseen."""
        return None

    def show_progress(self, step: int, total_steps: int, line: str) -> None:
        if not self._terminal.is_terminal:
            if self._is_time(SECONDS_BETWEEN_LINES) or step == total_steps:
                self.say(line)
            return
        if self._bar is None:
            columns = (BarColumn(bar_width=20), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=self._terminal, refresh_per_second=1 / SECONDS_BETWEEN_UPDATES)
            self._bar.add_task(line, total=total_steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step, description=line)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._shown_at = -math.inf

    def _is_time(self, interval: float) -> bool:
        now = time.monotonic()
        if now < self._shown_at + interval:
            return False
        self._shown_at = now
        return True


class StandardOutput(Screen):
    def __init__(self) -> None:
        super().__init__(console())

    def say(self, text: str) -> None:
        print(harmless(text), flush=True)


class Logger(Screen):
    """Notes and losses of data are warnings, which Python shows by default. All else is at the level INFO."""

    def __init__(self) -> None:
        super().__init__(console(stderr=True))

    def say(self, text: str) -> None:
        inform(harmless(text))

    def alert(self, text: str) -> None:
        warn(text)

    def show_rows(self, rows: Rows) -> None:
        log_rows(rows)

    def show_losses(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            warn(sentence)


class Notebook(StandardOutput):
    """Its bar is plain HTML, which needs no widget extension."""

    def __init__(self) -> None:
        super().__init__()
        self._display: Any = None
        self._latest: dict[str, str] = {}

    def show_progress(self, step: int, total_steps: int, line: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{step}" max="{total_steps}"></progress> <code>{html.escape(line)}</code>'
        self._latest = {"text/html": bar, "text/plain": line}
        if self._display is None:
            self._display = display(self._latest, raw=True, display_id=True)
        elif self._is_time(SECONDS_BETWEEN_UPDATES):
            self._display.update(self._latest, raw=True)

    def end_progress(self) -> None:
        if self._display is not None:
            self._display.update(self._latest, raw=True)
        self._display = None


class Silent(Screen):
    def __init__(self) -> None:
        super().__init__(Console(quiet=True, force_terminal=False, force_jupyter=False))

    def say(self, text: str) -> None:
        return None


def library_screen() -> Screen:
    """Return the screen of a run that Python code has started. Only rank 0 speaks."""
    if rank():
        return Silent()
    return Notebook() if Console().is_jupyter else Logger()
