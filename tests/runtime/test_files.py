"""The event loop reads small files on the daemon's own threads."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from tierd.runtime.files import FileThread


def test_reading_needs_no_thread_of_the_default_executor(tmp_path):
    (path := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")

    async def read():
        (closed := ThreadPoolExecutor()).shutdown()
        asyncio.get_running_loop().set_default_executor(closed)
        return await FileThread("test").read_text(path)

    assert asyncio.run(read()) == "secret\n"


def test_hung_secret_does_not_block_an_exit(start_daemon, tmp_path):
    os.mkfifo(pipe := tmp_path / "secret")
    daemon = start_daemon(started=False, cluster_secret_file=pipe).start(wait=False)
    with pipe.open("w"):  # This returns once the daemon is reading, and then sends nothing.
        assert daemon.stop() == 0
