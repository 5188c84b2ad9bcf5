"""The demo on the real model, with a shorter conversation."""

import json

from tests.support.daemon import tierd


def test_conversation_returns_from_ram_and_from_disk_with_the_same_tokens():
    result = tierd("demo", "--tokens", 1024, "--json", timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert [list(step["blocks"]) for step in report["steps"]] == [
        ["gpu"],
        ["ram"],
        ["gpu"],
        ["disk"],
        ["gpu"],
    ]
    assert report["same_tokens"] and report["restored"]
