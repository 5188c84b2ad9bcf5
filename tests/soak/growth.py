"""Watches a long-lived process for leaks."""

import os
import re
from pathlib import Path

import numpy as np

# What a process may gain all the same: pools fill up, and malloc keeps some of what is freed.
_SLACK = {"descriptors": 5, "threads": 8, "windows": 4, "MiB": 24}


class Growth:
    def __init__(self, name, pid):
        self._name, self._proc = name, Path(f"/proc/{pid}")
        self._samples = []

    def sample(self):
        status = dict(re.findall(r"(\w+):\s+(\d+)", (self._proc / "status").read_text()))
        self._samples.append(
            (
                len(os.listdir(self._proc / "fd")),
                int(status["Threads"]),
                (self._proc / "maps").read_text().count("memfd:tierd-window"),
                (int(status["RssAnon"]) + int(status["VmSwap"])) / 1024,
            )
        )

    def check(self):
        """Compares the last quarter of its life with the second: the first is a warm-up.

        Background writes and late releases only add, so a leak shows in the low samples.
        """
        _, early, _, late = (
            np.percentile(part, 25, axis=0) for part in np.array_split(self._samples, 4)
        )
        rows = list(zip(_SLACK, early, late))
        print(f"{self._name}:", ", ".join(f"{a:.0f} -> {b:.0f} {what}" for what, a, b in rows))
        for what, a, b in rows:
            assert b <= a + _SLACK[what], f"{self._name} grew from {a:.0f} to {b:.0f} {what}"
