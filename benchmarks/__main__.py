"""Print the speed table, and leave the ratios in work_dirs/bench.json."""

import argparse
import json
from importlib import import_module

import torch
from tabulate import tabulate

from mmood.runtime.files import write_text
from mmood.runtime.optim import training_dtype

from .harness import compare

AREAS = ("classification", "detection", "density", "alarm")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"compiled, or by default {', '.join(AREAS)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    results = {}
    for area in parser.parse_args().areas or AREAS:
        for row in import_module(f"benchmarks.{area}").rows(device):
            results[row.name] = found = compare(row, device)
            print(f"{row.name}: {', '.join(f'{key} {value:.3g}' for key, value in found.items())}", flush=True)
            write_text(
                "work_dirs/bench.json", json.dumps({name: own["ratio"] for name, own in results.items()}, indent=1)
            )
    cells = (
        "{ratio:.2f} ({lowest:.2f} to {highest:.2f})",
        "{same_precision:.2f}",
        "{our_seconds:.2f} / {peer_seconds:.2f}",
        "{our_mb:.0f} / {peer_mb:.0f}",
    )
    table = [[name, *(cell.format(**found) for cell in cells)] for name, found in results.items()]
    header = ["Work", "Ratio (range)", "At equal precision", "Seconds, ours / peer", "Peak MB, ours / peer"]
    print(f"\n{hardware}, torch {torch.__version__}, training in {training_dtype(device)}\n")
    print(tabulate(table, header, "github", disable_numparse=True))


main()
