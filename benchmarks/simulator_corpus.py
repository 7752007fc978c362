"""Runs NVIDIA's DSL examples, unedited, under `cutekit sim`, and prints the results in docs/simulator_corpus.md.

    python benchmarks/simulator_corpus.py path/to/cutlass [PATTERN]

Each example compares its own result with a reference, and fails if they differ. `simulator_corpus.txt` lists them.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cutekit.sim import Report


def run(arch: str, script: Path, args: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cutekit", "sim", "--arch", arch, "--json", "found.json", str(script), *args]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if not Path(folder, "found.json").exists():
            sys.exit(done.stderr)
        report = Report.from_json(Path(folder, "found.json").read_text())
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
    kinds = dict.fromkeys(f"{finding.severity} `{finding.kind}`" for finding in report.findings)
    return ", ".join(["fails" if done.returncode else "right", *kinds])


def main(checkout: str, pattern: str = "") -> None:
    examples = Path(checkout, "examples/python/CuTeDSL").resolve()
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if not line.startswith("#") and re.search(pattern, line):
            arch, path, *args = line.split()
            print(f"| `{path}` | {arch} | {run(arch, examples / path, args)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
