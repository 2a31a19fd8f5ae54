"""padless against its peers: a fresh process for each run, in alternating order, and the median of the rounds.

Every peer has padless's allocator settings, precision and compiling. In the first round it tries its other settings
one change at a time, and keeps each that is faster.
"""

import argparse
import math
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks import contenders, head, headlines, jobs, peers, workloads
from benchmarks.contenders import Contender, Result
from benchmarks.jobs import Race
from benchmarks.machine import PEAK_RATES, Machine, hardware, matrix_rate
from benchmarks.rounds import turns
from benchmarks.runs import Setting
from benchmarks.tables import Entry, race_table
from benchmarks.work import work_of


@dataclass(frozen=True)
class Track:
    """A race whose data is in `folder`. After `deadline`, no further setting is tried and no further round begun."""

    race: Race
    machine: Machine
    folder: Path
    deadline: float

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def run(self, contender: Contender, setting: Setting) -> Result:
        arguments = (contender, setting, self.race.workload, self.folder, self.machine.device)
        result = self.machine.apart(contenders.measure, *arguments)
        print(f"  {contender.name}, {setting}: {result.speed:,.0f} tokens/s, {result}", file=sys.stderr, flush=True)
        return result

    def find_fastest(self, contender: Contender) -> Entry:
        """Return its best setting with that one result. A setting that fails, for memory say, is passed over."""
        best = Entry(contender, self.race.first_setting(contender))
        for change in [{}, *self.race.changes(contender)]:
            if best.results and self.is_late:
                best.untried.append(change)
                continue
            setting = replace(best.setting, **change)
            try:
                result = self.run(contender, setting)
            except Exception:
                print(f"  {contender.name}, {setting}: failed\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                continue
            if not best.results or result.speed > best.results[0].speed:
                best = Entry(contender, setting, results=[result])
        if not best.results:
            raise RuntimeError(f"No setting of {contender.name} ran.")
        return best


def run_race(track: Track, rounds: int) -> tuple[list[Entry], float]:
    """Return the contenders' runs, and the rate of `torch.mm` between them."""
    race = track.race
    entries: dict[Contender, Entry] = {}
    rates = []
    for order in turns(race.batches, rounds):
        if entries and track.is_late:
            break
        rates.append(track.machine.apart(matrix_rate, race.precision, track.machine.device, race.workload.is_tiny))
        for contender in order:
            if contender in entries:
                entries[contender].results.append(track.run(contender, entries[contender].setting))
            else:
                entries[contender] = track.find_fastest(contender)
    return list(entries.values()), median(rates)


def report_race(job: str, race: Race, machine: Machine, peak_rate: float | None, flags: argparse.Namespace) -> str:
    """Run the race, note it for the headlines if it ran as it is defined, and return its table."""
    deadline = time.monotonic() + flags.search_seconds
    race = _as_asked(race, flags)
    workload = race.workload
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        machine.apart(workloads.build, workload, folder)
        work = machine.apart(work_of, workload, workloads.read_steps(folder / "train")[workload.timed])
        entries, rate = run_race(Track(race, machine, folder, deadline), flags.rounds)
    if not (flags.rehearse or flags.step_tokens or flags.no_compile or flags.contenders):
        rivals = [entry for entry in entries if entry.contender.name != "unshared"]
        speeds = {entry.contender.title: entry.median("speed") for entry in rivals}
        memory = {entry.contender.title: entry.median("peak_bytes") for entry in rivals}
        headlines.record(job if machine.device == "cpu" else f"{job}-gpu", speeds, memory)
    rates = {"`torch.mm`": rate}
    if peak_rate:
        rates["the card's peak"] = peak_rate
    return race_table(workload, work, entries, rates)


def _as_asked(race: Race, flags: argparse.Namespace) -> Race:
    workload = race.workload
    if flags.step_tokens:
        workload = replace(workload, step_tokens=flags.step_tokens)
    if flags.rehearse:
        workload = workload.tiny()
    batches = {}
    for contender, sizes in race.batches.items():
        if flags.contenders and contender.name not in flags.contenders:
            continue
        if flags.batch and sizes and contender.name != "padless":
            sizes = flags.batch
        batches[contender] = sizes[:1] if flags.rehearse else sizes
    if not batches:
        raise ValueError(f"--contenders names none of {', '.join(contender.name for contender in race.batches)}.")
    return replace(race, workload=workload, batches=batches, compiling=[None] if flags.no_compile else race.compiling)


def _parser() -> argparse.ArgumentParser:
    names = sorted({contender.name for race in jobs.cpu_races(True).values() for contender in race.batches})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="such as text or head; `sharing` is six jobs")
    parser.add_argument("--contenders", nargs="+", choices=names, help="by default, all of a job's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", nargs="+", type=int, help="the batch sizes that padless's rivals try; one pins it")
    parser.add_argument("--step-tokens", type=int, help="in place of the job's; a small step finds a batch size sooner")
    parser.add_argument("--no-compile", action="store_true", help="on CUDA, compile no contender")
    parser.add_argument(
        "--search-seconds", type=float, default=math.inf, help="after these, a job begins no further setting or round"
    )
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size; for CUDA, on the simulated device")
    return parser


def main() -> None:
    parser = _parser()
    flags = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    on_gpu = flags.device == "cuda"
    machine = Machine(flags.device, is_simulated=on_gpu and flags.rehearse)
    machine.preload()
    found = machine.apart(hardware, machine.device)
    races = jobs.gpu_races(machine.apart(peers.packed_attention)) if on_gpu else jobs.cpu_races(found.has_bf16)
    known = [*races, "head"]
    chosen = []
    for job in flags.only or known:
        chosen += [name for name in jobs.SHARING if name in races] if job == "sharing" else [job]
    if not set(chosen).issubset(known):
        parser.error(f"--only takes these jobs on this device: sharing, {', '.join(known)}")

    print(f"{found.name}; {found.libraries}", flush=True)
    failed = []
    for job in chosen:
        print(f"\n### {job}\n", flush=True)
        try:
            if job == "head":
                print(head.table(machine, 256 if flags.rehearse else head.VOCABULARY), flush=True)
            else:
                print(report_race(job, races[job], machine, PEAK_RATES.get(found.name), flags), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(job)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
