"""Timing mmood beside a peer: warmed up, interleaved, and with the spread and the peak memory.

Each side has a process of its own, so that neither gains from the other's heap or global settings.
"""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

Work = Callable[[], object]
Side = Callable[[], Work]
REPEATS = 3

_work: Work  # In a side's process.


@dataclass
class Row:
    """One comparison. A side can be pickled, as a `partial` can. It sets itself up, and returns the work to time.

    Both sides' work is the same amount, takes from half a second to ten, and can be done again and again.
    `same_precision` is the pair (ours, peer) at equal precision; leave it out if the main pair already is.
    """

    name: str
    ours: Side
    peer: Side
    same_precision: tuple[Side, Side] | None = None


def _warm_up(side: Side) -> None:
    global _work
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in a program of its own.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK")
    _work = side()
    _work()
    _work()


def _measure(device: str) -> tuple[float, float]:
    """Seconds, and peak MB: of the process on a CPU (Linux only), and of torch's allocations on a GPU."""
    gc.collect()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    _work()
    if device == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**20
    return time.perf_counter() - start, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def compare(row: Row, device: str) -> dict[str, float]:
    """The median over repeats of the peer's time divided by ours, with its range."""
    equal = row.same_precision or (row.ours, row.peer)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Imports must not start CUDA, which survives no fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.alarm"])
    with ExitStack() as stack:
        processes = {
            side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in {row.ours, row.peer, *equal}
        }
        starts = (process.submit(_warm_up, side) for side, process in processes.items())
        for started in list(starts) if device == "cuda" else starts:  # On a CPU, their threads would fight for cores.
            started.result()
        turns = [
            {side: process.submit(_measure, device).result() for side, process in processes.items()}
            for _ in range(REPEATS)
        ]

    def ratios(ours: Side, peer: Side) -> list[float]:
        return [turn[peer][0] / turn[ours][0] for turn in turns]

    main = ratios(row.ours, row.peer)
    return dict(
        ratio=median(main),
        lowest=min(main),
        highest=max(main),
        same_precision=median(ratios(*equal)),
        our_seconds=median(turn[row.ours][0] for turn in turns),
        peer_seconds=median(turn[row.peer][0] for turn in turns),
        our_mb=turns[-1][row.ours][1],
        peer_mb=turns[-1][row.peer][1],
    )
