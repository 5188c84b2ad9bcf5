"""A folder that several daemons use as their shared tier."""

from tests.support.daemon import Daemon


class Volume:
    def __init__(self, start_daemon):
        self._start_daemon = start_daemon
        self.path = start_daemon(started=False).folder / "volume"

    def node(self, kind=Daemon, **settings):
        # A loaded test machine can miss the default deadline for lookups.
        defaults = {"shared_size": "256Mi", "shared_lookup_timeout": "10s"}
        return self._start_daemon(kind=kind, shared_url=self.path.as_uri(), **defaults | settings)

    def files(self):
        return list(self.path.glob("blocks/*/*"))

    def file_of(self, key):
        (path,) = self.path.glob(f"blocks/*/*-{key.hex()}")
        return path

    def allocated_bytes(self):
        total = 0
        for path in self.path.glob("*/*/*"), self.path.glob("*/*"), self.path.glob("*"):
            total += sum(each.lstat().st_blocks * 512 for each in path)
        return total
