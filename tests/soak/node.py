"""The daemon and its clients, and the checks that they keep going."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import contextmanager, suppress

from tests.soak import client
from tests.soak.board import PATHS, STEADY, TIERS, content, open_board
from tests.support.daemon import Daemon, free_port
from tests.support.data import chain
from tests.support.keys import with_keys
from tierd_client import Client, Refused

PATIENCE = 60  # seconds; a busy machine is slow, but not this slow
_HOST = "127.0.0.2"  # so that no other test takes its ports while the daemon is down
_PINNED = STEADY[2]

# A new client costs a fork, not a second of imports.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.soak.client"])


class Node:
    def __init__(self, folder, rng):
        self.volume, self.board = folder / "volume", open_board(folder, "w+")
        self._memory = tempfile.TemporaryDirectory(prefix="tierd-", dir="/dev/shm")
        self.config = folder / "tierd.yaml"
        self.config.write_text("log_level: info")
        self.daemon = Daemon(
            folder,
            config=self.config,
            ram_path=self._memory.name,
            http=f"{_HOST}:{free_port()}",
            grpc=f"{_HOST}:{free_port()}",
            ram_size="32Mi",
            disk_size="64Mi",
            shared_url=self.volume.as_uri(),
            shared_size="192Mi",
            shared_lookup_timeout="10s",  # a loaded machine can miss the default
        )
        self.clients = {}
        self._rng, self._pinned = rng, []

    def start_client(self, seat, watched=False):
        """`watched` says that its memory will be checked for growth."""
        inline = PATHS[seat] == "inline"
        address = self.daemon.settings["grpc"] if inline else self.daemon.address
        arguments = (self.daemon.folder, seat, address, self._rng.getrandbits(64), watched)
        self.clients[seat] = _processes.Process(target=client.run, args=arguments)
        self.clients[seat].start()

    def kill_client(self, seat):
        self._check_alive()
        process = self.clients.pop(seat)
        process.kill()
        process.join()
        process.close()

    def kill_daemon(self):
        self._check_alive()
        self.daemon.kill()

    def restart_daemon(self, sealed):
        """Restarts it cleanly, with another key. A chain that it had pinned must stay so."""
        self._check_alive()
        space, keys = _PINNED, chain(self._rng.random(), 4)
        self._pinned += keys
        data, pinned = b"".join(content(space, key) for key in keys), 0
        with Client(self.daemon.address, "soak", space.tenant, timeout=PATIENCE) as own:
            blocks = own.namespace(space.name, space.block_bytes)
            while pinned < len(keys):  # The other clients may fill RAM, or evict it first.
                with suppress(Refused):
                    blocks.put(keys, data)
                    pinned = blocks.pin(keys, ttl=PATIENCE)
            assert self.daemon.stop() == 0, "the daemon did not stop cleanly"
            was_sealed = os.path.exists(f"{self._memory.name}/seal")
            keyed = with_keys(self.daemon.folder, self._rng.choice((None, "a", "b")), "a", "b")
            self.daemon.start(ram_path=self._memory.name if sealed else "off", **keyed)
            if was_sealed and sealed:
                assert blocks.lookup(keys).tiers == ["ram"] * 4, "sealed RAM was lost"
            out = bytearray(len(data))
            assert blocks.get(keys, out) == len(keys) and out == data, "a pinned block was lost"
            assert blocks.unpin(keys) == len(keys), "a pin was lost"
        return was_sealed and sealed

    def reload(self):
        """Changes live settings, or now and then writes bad ones."""
        percent, hold = self._rng.choice([30, 50, 101]), self._rng.choice(["1s", "5s"])
        self.config.write_text(f"ram: {{pin_percent: {percent}, hold: {hold}}}")
        self.daemon.process.send_signal(signal.SIGHUP)
        if percent > 100:
            assert self._wait(lambda: self.daemon.metric("settings_error")), "bad settings passed"
            self.config.write_text("log_level: info")

    def wait_for_hits(self):
        """Until every client has loaded blocks again."""
        before = self.board.copy()
        if not self._wait(lambda: (self.board["hits"] > before["hits"]).all()):
            # Asked anew, since a client may have made calls before it hung.
            calls = self.board["calls"].copy()
            self._wait(lambda: (self.board["calls"] > calls).all(), 10 * client.TIMEOUT)
            for seat in (self.board["calls"] == calls).nonzero()[0]:
                os.kill(self.clients[seat].pid, signal.SIGUSR1)
                time.sleep(1)
                raise AssertionError(f"the {PATHS[seat]} client hangs: see its threads above")
            raise AssertionError(f"hits did not return: {self.board['hits'] - before['hits']}")

    @contextmanager
    def resting(self):
        """While this lasts, every client has all its slots and connections open, and is idle."""
        self.board["rest_wanted"] = number = self.board["resting"].max() + 1
        try:
            resting = self._wait(lambda: (self.board["resting"] == number).all())
            assert resting, "a client could not open all its slots again"
            yield
        finally:
            self.board["rest_wanted"] = 0

    def wait_for_tiers(self, since):
        """Until each tier has served blocks that `since`, a copy of the board, does not count."""
        for tier in TIERS:
            served = self._wait(lambda t=tier: self.board[t].sum() > since[t].sum())
            assert served, f"hits did not return from {tier}"

    def stop_clients(self):
        """They must exit, and the daemon must let go of all that was theirs."""
        self._check_alive()
        for process in self.clients.values():
            process.terminate()
        for seat, process in list(self.clients.items()):
            process.join(PATIENCE)
            assert process.exitcode == 0, f"client {seat} failed, or hangs at exit"
            del self.clients[seat]
        with self.daemon.client(pod="soak", tenant=_PINNED.tenant) as own:
            # A kill soon after an unpin can bring the pin back.
            own.namespace(_PINNED.name, _PINNED.block_bytes).unpin(self._pinned)
        for name in ("clients", "windows", "held_bytes", "pinned_bytes", "unwritten_bytes"):
            drained = self._wait(lambda name=name: not self.daemon.metric(name))
            assert drained, f"tierd_{name} stays at {self.daemon.metric(name)} with no clients"

    def close(self):
        for process in self.clients.values():
            process.kill()
        if self.daemon.process:
            self.daemon.kill()
        self._memory.cleanup()

    def _wait(self, done, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._check_alive()
            if done():
                return True
            time.sleep(0.01)
        return False

    def _check_alive(self):
        assert self.daemon.process.poll() is None, "the daemon died by itself"
        for seat, process in self.clients.items():
            assert process.is_alive(), f"client {seat} ended with {process.exitcode}: see above"
        assert not self.board["failed"].any(), "a client failed: see above"
