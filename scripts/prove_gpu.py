"""Runs the GPU tests, the benchmark and the demo within a time limit, the most important first.

    python scripts/prove_gpu.py FOLDER

It installs nothing and needs no network. Each step's output goes to FOLDER/output.txt as it comes,
and its outcome to FOLDER/summary.json, with the card and the commit. A step that fails, or that is
cut off, does not stop the later ones.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS = 465  # of 8 minutes
_LEAST_SECONDS = 5


class Step(NamedTuple):
    name: str
    arguments: str  # of Python
    seconds: float  # at most, so that one that hangs leaves time for the rest
    transport: str = "auto"


_PYTEST = "-m pytest -v --tb=short -p no:cacheprovider"
_PAGED = "tests/gpu/test_adapters.py -k"
_ROUND_TRIPS = "blocks_return or long_load"
_BENCH = "-m tierd bench --device cuda --only"
STEPS = [
    Step("the right bytes", f"{_PYTEST} {_PAGED} '{_ROUND_TRIPS}'", 60),
    Step("paged speed", f"{_BENCH} paged", 90),
    Step("the driver's rules", f"{_PYTEST} tests/gpu/test_cuda.py", 120),
    Step("demo", "-m tierd demo --device cuda --model random-8b", 90),
    Step("the adapters", f"{_PYTEST} {_PAGED} 'not ({_ROUND_TRIPS})'", 150),
    Step("paged speed, a call for each slot", f"{_BENCH} paged --size 1Gi", 60, "grpc"),
    Step("beside matmuls", f"{_BENCH} matmul --size 1Gi", 60),
    Step("first token", f"{_BENCH} model", 180),
]


def output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20)
    return "" if result.returncode else result.stdout.strip()


def cards() -> list[str]:
    query = "--query-gpu=name,memory.total,driver_version,pcie.link.gen.max"
    return output_of("nvidia-smi", query, "--format=csv,noheader").splitlines()


def describe_run() -> dict[str, Any]:
    """A copy of the tree may have no history, so the source's hash stands beside the commit."""
    source = hashlib.sha256()
    for path in sorted([*ROOT.glob("tierd/**/*.py"), *ROOT.glob("clients/**/*.py")]):
        source.update(path.read_bytes())
    commit = output_of("git", "describe", "--always", "--dirty")
    return {
        "cards": cards(),
        "commit": os.environ.get("COMMIT") or commit or "unknown: set COMMIT",
        "source_sha256": source.hexdigest(),
        "cores": len(os.sched_getaffinity(0)),
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }


def run(step: Step, seconds: float, log: Path) -> str:
    paths = [ROOT, ROOT / "clients", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TIERD_TRANSPORT": step.transport,
    }
    with log.open("a") as file:
        print(f"\n=== {step.name}: python {step.arguments}", file=file, flush=True)
        command = [sys.executable, *shlex.split(step.arguments)]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "cut off"
    finally:
        with suppress(ProcessLookupError):  # Its daemons go with it.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def prove(steps: Sequence[Step], folder: Path, limit: float) -> bool:
    """Returns whether every step passed. A missed speed target shows only in the output."""
    deadline, summary = time.monotonic() + limit, describe_run()
    summary["steps"] = {step.name: {"outcome": "not run"} for step in steps}
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "output.txt"
    log.write_text(f"{summary['cards']} at commit {summary['commit']}\n")

    def record(step: Step, **result: object) -> None:
        summary["steps"][step.name] = result
        (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    for step in steps:
        start = time.monotonic()
        if (seconds := min(step.seconds, deadline - start)) < min(step.seconds, _LEAST_SECONDS):
            outcome = "not run"
        else:
            record(step, outcome="running")
            outcome = run(step, seconds, log)
        record(step, outcome=outcome, seconds=round(time.monotonic() - start))
        print(f"{step.name}: {outcome}", flush=True)
    return all(each["outcome"] == "passed" for each in summary["steps"].values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not cards():
        parser.exit(1, "this needs an NVIDIA GPU, and nvidia-smi finds none\n")
    passed = prove(STEPS, folder, LIMIT_SECONDS)
    print(f"The results are in {folder}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
