"""The generated pages say what the code says."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_references_have_not_drifted(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/write_references.py", tmp_path], check=True)
    for name in ("settings.md", "metrics.md"):
        assert (ROOT / "docs" / name).read_text() == (tmp_path / name).read_text(), "run make docs"


def test_reference_lists_the_metrics_that_a_daemon_serves(roomy_daemon):
    served = re.findall(r"^# TYPE (tierd_\w+) (\w+)", roomy_daemon.http("/metrics")[1], re.M)
    listed = re.findall(r"^\| `(\w+)` \| (\w+)", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert served and sorted(served) == sorted(listed)


def test_chart_shows_the_figures_in_the_docs():
    drawn = subprocess.check_output([sys.executable, ROOT / "scripts/draw_chart.py"], text=True)
    assert drawn == (ROOT / "docs/images/performance.svg").read_text(), "run make docs"
