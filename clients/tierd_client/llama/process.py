"""Runs llama-server as a child that cannot outlive this process, in a private scratch folder."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tierd_client.errors import InvalidArgument
from tierd_client.llama.flags import PRESETS, Flags, without

_PREFIX = "tierd-llama-"
_REPLACED_OPTIONS = ("host", "port", "ssl-key-file", "ssl-cert-file")


class Scratch:
    """A folder that only this user can enter, for the server's socket and its state files.

    It is locked while this process lives. A new start removes the folders that nobody has locked.
    """

    def __init__(self, parent: Path) -> None:
        for folder in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                descriptor = _lock(folder)
                if os.fstat(descriptor).st_uid == os.geteuid():
                    shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)
        while True:  # Another start may remove a new folder before it is locked.
            self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
            self.states = self._folder / "states"
            with suppress(FileNotFoundError, BlockingIOError):
                self._descriptor = _lock(self._folder)
                self.states.mkdir()
                break
        # A socket's path has at most 107 bytes. This one is short wherever the folder is.
        self.socket = f"/proc/{os.getpid()}/fd/{self._descriptor}/llama.sock"
        self._links: Counter[str] = Counter()

    def new_file(self) -> Path:
        """Returns a name that the server can save to or restore from, and no client can guess."""
        return self.states / os.urandom(16).hex()

    @contextmanager
    def linked(self, target: Path) -> Iterator[None]:
        """Lets the server use a file of the user's own --slot-save-path, under the same name."""
        link = self.states / target.name
        if not self._links[link.name]:
            link.symlink_to(target)
        self._links[link.name] += 1
        try:
            yield
        finally:
            self._links -= Counter([link.name])
            if not self._links[link.name]:
                link.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._descriptor)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_router(words: Sequence[str], flags: Flags) -> bool:
    """llama-server with no model is a router. Another program may be a script that adds one."""
    names_model = flags.has("model", "model-url", "hf-repo", "docker-repo", *PRESETS)
    return not names_model and any(Path(word).name == "llama-server" for word in words)


class Listener(NamedTuple):
    """The process that listens on the socket. Its flags include any that a script has added."""

    flags: Flags
    folder: Path  # Relative paths start here.
    user_states: Path | None  # This is the user's own --slot-save-path.


class Child:
    """The user's command, in a process group of its own, so that it gets each signal only once.

    The group inherits one end of a pipe, and this process keeps the other. When this process ends,
    even by SIGKILL, the kernel sends SIGKILL to the group. That covers a wrapper script's children.
    """

    def __init__(self, words: Sequence[str], variables: Mapping[str, str], scratch: Scratch):
        self._scratch = scratch
        flags = Flags(words, variables)
        self._user_states = flags.every("slot-save-path")
        if not all(map(os.path.isdir, self._user_states)):
            raise InvalidArgument(
                f"--slot-save-path is {self._user_states[-1]}, which is not a folder"
            )
        words, variables = without(_REPLACED_OPTIONS, words, variables)
        words += ["--host", scratch.socket]
        # A router's servers listen on TCP ports, and Vertex AI's route can reach any other. Through
        # either, a client could get at the slots without the proxy.
        if not (_is_router(words, flags) or flags.text("vertex-ai-mode")):
            words, _ = without(["slot-save-path"], words, {})
            words += ["--slot-save-path", str(scratch.states)]
            # Otherwise the server may empty a slot before its state has been saved.
            variables["LLAMA_ARG_CACHE_IDLE_SLOTS"] = "false"
            words += ["--no-cache-idle-slots"] * ("--cache-idle-slots" in words)
            if flags.has("hf-repo") and not flags.has("cache-reuse"):
                words += ["--cache-reuse", "0"]  # Otherwise the repository could set it, unseen.
        theirs, self._lifeline = os.pipe()
        os.set_inheritable(theirs, True)
        try:
            self._process = subprocess.Popen(
                words, env=variables, close_fds=False, start_new_session=True
            )
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        except (FileNotFoundError, PermissionError) as error:
            raise InvalidArgument(
                f"cannot run {words[0]}: {error.strerror}. Install llama.cpp, or give the path of "
                "its llama-server"
            ) from None
        finally:
            os.close(theirs)

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def wait(self) -> int:
        """Blocks until it ends. A death by a signal gives 128 plus its number, as in a shell."""
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def close(self) -> None:
        os.close(self._lifeline)

    def listener(self) -> Listener:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._scratch.socket)
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process = Path(f"/proc/{struct.unpack('iII', credentials)[0]}")
        words, pairs = (
            os.fsdecode((process / name).read_bytes()).split("\0")[:-1]
            for name in ("cmdline", "environ")
        )
        flags = Flags(words, dict(pair.partition("=")[::2] for pair in pairs))
        folder, paths = (process / "cwd").readlink(), flags.every("slot-save-path")
        theirs = [
            path for path in (*paths, *self._user_states) if path != str(self._scratch.states)
        ]
        return Listener(flags, folder, folder / theirs[-1] if theirs else None)
