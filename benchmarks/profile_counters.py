"""Records Nsight Compute's wavefronts and sectors, which `tests/sim/test_profile.py` holds the simulator's against.

On a Hopper card: `python benchmarks/profile_counters.py tests/data/ncu_counters.json`. It measures the whole kernels of
`tests/profiled_kernels.py`, and single accesses of a warp in which some lanes take no part.
"""

import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import profiled_kernels  # noqa: E402
import ptx_kernels  # noqa: E402

COLUMNS = {
    "wavefronts": "L1 Wavefronts Shared",
    "ideal_wavefronts": "L1 Wavefronts Shared Ideal",
    "sectors": "L2 Theoretical Sectors Global",
    "ideal_sectors": "L2 Theoretical Sectors Global Ideal",
}
MASKS = (2**32 - 1, 1, 0xFF, 0xFFFF, 0xFFFF0000, 0x00FF00FF, 0x55555555, 0x11111111, 0x00010001, 0x80000001, 0xFFFFFF)
FORMS = {
    "load": (4, 8, 16),
    "store": (4, 8, 16),
    "atomic": (4,),
    "cp.async.ca": (4, 8, 16),
    "cp.async.cg": (16,),
    "global load": (1, 4, 16),
    "global store": (4, 16),
}


def single_accesses() -> list[dict]:
    rng, accesses = random.Random(0), []
    for op, size in ((op, size) for op, sizes in FORMS.items() for size in sizes):
        for mask in (*MASKS, rng.getrandbits(32), rng.getrandbits(32) & rng.getrandbits(32)):
            patterns = [range(32), [lane // 2 for lane in range(32)], [128 // size * lane for lane in range(32)]]
            for items in [*patterns, rng.sample(range(128), 32)]:
                addresses = [size * item if mask >> lane & 1 else None for lane, item in enumerate(items)]
                accesses.append({"op": op, "access_bytes": size, "addresses": addresses})
    for op, count in ((op, count) for op in ("ldmatrix", "stmatrix") for count in (1, 2)):
        for items in (range(32), [8 * lane for lane in range(32)], rng.sample(range(128), 32)):
            addresses = [16 * item if lane < 8 * count else None for lane, item in enumerate(items)]
            accesses.append({"op": op, "access_bytes": 16, "addresses": addresses})
    return accesses


def launch() -> None:
    from cutlass.cute.runtime import from_dlpack

    for function, tensors, constants, want in profiled_kernels.cases().values():
        tensors = [x.cuda() for x in tensors]
        function(*(from_dlpack(x, assumed_align=16) for x in tensors), *constants)
        assert torch.equal(tensors[-1].cpu(), want)
    ptx, table, out = ptx_kernels.accesses_kernel(single_accesses())
    ptx_kernels.run(torch.device("cuda"), ptx, table, out)


def instructions(report: Path) -> list[list[dict[str, str]]]:
    """Each kernel's rows of the source page."""
    text = subprocess.run(
        ["ncu", "--import", report, "--page", "source", "--csv"], capture_output=True, text=True
    ).stdout
    parts = text.split('"Kernel Name"')[1:]
    return [list(csv.DictReader(part.splitlines()[1:])) for part in parts]


def counts(rows: list[dict[str, str]]) -> dict[str, int]:
    return {name: sum(int(row.get(column) or 0) for row in rows) for name, column in COLUMNS.items()}


def record(path: Path, report: Path) -> None:
    *kernels, singles = instructions(report)
    data = {
        "card": torch.cuda.get_device_name(),
        "kernels": dict(zip(profiled_kernels.cases(), map(counts, kernels), strict=True)),
    }
    groups: list[list[dict[str, str]]] = [[]]
    for row in singles:  # Each access lies between two barriers.
        groups.append([]) if "BAR.SYNC" in row["Source"] else groups[-1].append(row)
    accesses = [access | counts(rows) for access, rows in zip(single_accesses(), groups[1::2], strict=True)]
    lines = ",\n".join(json.dumps(access, separators=(",", ":")) for access in accesses)
    path.write_text(f'{json.dumps(data, indent=1)[:-2]},\n "accesses": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    if sys.argv[1] == "--launch":
        launch()
    else:
        report = Path(tempfile.gettempdir(), "profile_counters.ncu-rep")
        options = ["--clock-control", "none", "--section", "SourceCounters", "-k", "regex:^kernel_|^test$", "-f"]
        subprocess.run(["ncu", *options, "-o", report, sys.executable, __file__, "--launch"], check=True)
        record(Path(sys.argv[1]), report)
