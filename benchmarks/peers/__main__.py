"""Runs tierd, Mooncake Store and LMCache in turns, checks the bytes, and compares their speeds.

python -m benchmarks.peers [--only SYSTEM]... [--row TEXT]...
"""

import argparse
import statistics
from contextlib import ExitStack, closing

from benchmarks.peers import table
from benchmarks.peers.isolation import isolate
from benchmarks.peers.rows import ROWS, Row
from benchmarks.peers.worker import SYSTEMS, Worker

_ROUNDS = 7


def compare(workers: list[Worker], rows: list[Row]) -> None:
    """Prints each row's medians. Rows of the same shape come from the same rounds."""
    print(table.HEADER, flush=True)
    for shape in dict.fromkeys(row.shape for row in rows):
        # The systems take turns, so that only one is busy and noise hits all alike.
        _warm_up, *rounds = (
            {worker.system: worker.run_round(shape) for worker in workers}
            for _ in range(1 + _ROUNDS)
        )
        for row in (row for row in rows if row.shape == shape):
            seconds = {
                system: statistics.median(each[system][row.operation] for each in rounds)
                for system in rounds[0]
            }
            print(table.line(row, seconds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.peers", description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", choices=SYSTEMS, help="run only this system")
    parser.add_argument("--row", action="append", metavar="TEXT", help="run rows with this text")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if any(text in row.name for text in arguments.row or [""])]
    if not rows:
        parser.error("no row has that text. The rows are: " + "; ".join(row.name for row in ROWS))

    isolate()
    with ExitStack() as stack:
        systems = [system for system in SYSTEMS if system in (arguments.only or SYSTEMS)]
        compare([stack.enter_context(closing(Worker(system))) for system in systems], rows)


if __name__ == "__main__":
    main()
