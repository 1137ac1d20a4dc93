"""Training a list of runs, as far as they are not finished."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmood.errors import InputError
from mmood.runtime.checkpoints import latest_checkpoint
from mmood.runtime.files import write_text

from .table import Runs, gather
from .train import train

Plan = Mapping[str, tuple[str | Path, dict[str, Any]]]  # A run's name, to its config and options.


def _pin(record: Path, settings: Mapping[str, Any], begun: bool) -> None:
    """Record `settings`. Once work has begun under them, refuse others: its results would pass for theirs."""
    text = json.dumps({key: value for key, value in settings.items() if not key.endswith("_workers")}, default=str)
    if begun and record.exists():
        old, new = json.loads(record.read_bytes()), json.loads(text)
        if changes := [f"{key} was {old.get(key)}" for key in old | new if old.get(key) != new.get(key)]:
            raise InputError(f"{record} has other settings: {', '.join(changes)}. Repeat them, or give another --out.")
    else:
        write_text(record, text)


def init_once(init: Callable[..., str], config: Path, **arguments: Any) -> None:
    """Write `config` with `init`, unless an earlier call with the same arguments has."""
    _pin(config.with_suffix(".json"), arguments, begun=config.exists())
    if not config.exists():
        init(out=config, **arguments)


def pin_options(runs: Plan, out: str | Path) -> None:
    """Refuse the plan if one of its runs has begun with other options. The number of workers may change."""
    for name, (_, options) in runs.items():
        folder = Path(out, name)
        _pin(folder / "options.json", options, bool(latest_checkpoint(folder)) or (folder / "metrics.json").exists())


def run_missing(runs: Plan, out: str | Path) -> Runs:
    """Train each run in `out/<name>`, skipping finished runs and resuming broken ones."""
    pin_options(runs, out)
    for number, (name, (config, options)) in enumerate(runs.items(), 1):
        finished = Path(out, name, "metrics.json").exists()
        print(f"Run {number} of {len(runs)}: {name}{' (finished)' if finished else ''}", flush=True)
        if not finished:
            train(config, Path(out, name), options, resume=True)
    return gather(Path(out, name) for name in runs)
