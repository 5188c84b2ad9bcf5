"""Takes over the terminal, and gives it back as it was."""

import os
import select
import signal
import sys
import termios
import tty
from typing import Self

from tierd.cli.view.screen import Line

_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"  # the alternate screen, no cursor, no wrapping
_LEAVE = "\x1b[?7h\x1b[?25h\x1b[?1049l"


class Terminal:
    def __enter__(self) -> Self:
        self._keys = sys.stdin.fileno()
        self._modes = termios.tcgetattr(self._keys)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        tty.setcbreak(self._keys)
        _write(_ENTER)
        return self

    def __exit__(self, *_: object) -> None:
        _write(_LEAVE)
        termios.tcsetattr(self._keys, termios.TCSAFLUSH, self._modes)

    def draw(self, lines: list[Line], size: os.terminal_size) -> None:
        room = size.lines - 1
        hidden = f", {len(lines) - room} more lines" if len(lines) > room else ""
        rows = [*(lines + [Line()] * room)[:room], Line(f"q quits{hidden}", "2")]
        coloured = not os.environ.get("NO_COLOR")
        texts = (f"\x1b[2K\x1b[{row.style * coloured}m{row.text[: size.columns]}" for row in rows)
        _write("\x1b[H" + "\x1b[m\n".join(texts) + "\x1b[m")

    def wait_for_quit(self, seconds: float) -> bool:
        """Any other key ends the wait early."""
        if not select.select([self._keys], [], [], seconds)[0]:
            return False
        keys = os.read(self._keys, 64)
        return not keys or b"q" in keys.lower()


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    sys.stdout.buffer.flush()
