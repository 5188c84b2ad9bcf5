"""The script behind `make prove-gpu`, with stand-ins for its steps."""

import json
import runpy
import shlex
from pathlib import Path

from tierd.cli import bench

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/prove_gpu.py"))
Step = SCRIPT["Step"]


def test_each_outcome_is_recorded_as_it_comes_and_the_limit_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMIT", "abc123")
    steps = [
        Step("good", "-c 'print(6 * 7)'", 1.5),
        Step("bad", f"-c \"exit(open('{tmp_path}/summary.json').read())\"", 1.5),
        Step("hung", "-c 'import time; print(5 * 5); time.sleep(600)'", 2),
        Step("late", "-c pass", 60),
    ]
    assert not SCRIPT["prove"](steps, tmp_path, 6)
    summary = json.loads((tmp_path / "summary.json").read_text())
    outcomes = [each["outcome"] for each in summary["steps"].values()]
    assert (outcomes, summary["commit"]) == (["passed", "failed", "cut off", "not run"], "abc123")
    output = (tmp_path / "output.txt").read_text()
    assert all(text in output for text in ("\n42\n", '"passed"', '"running"', "\n25\n"))


def test_steps_cover_every_gpu_test_file_and_benchmark():
    words = {word for step in SCRIPT["STEPS"] for word in shlex.split(step.arguments)}
    files = {f"tests/gpu/{path.name}" for path in Path(__file__).parent.glob("gpu/test_*.py")}
    assert {*files, *bench._GROUPS["cuda"], "demo"} <= words
