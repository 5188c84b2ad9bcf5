"""A script that checks every page of a catalog, and prints the first problem.

LMDB trusts its file: a zeroed page aborts the process, and a truncated file is a SIGBUS. Its
verifier is pure Python, which in a thread would starve the event loop.
"""

import sys

import lmdb.verify


def problems(path: str) -> list[str]:
    with open(path, "rb") as file:  # into the page cache: the verifier jumps about
        while file.read(1 << 20):
            pass
    try:
        return list(lmdb.verify.verify(path, subdir=False))  # type: ignore[no-untyped-call]
    except (OSError, MemoryError):
        raise
    except Exception as error:
        return [repr(error)]


if __name__ == "__main__":
    print(*problems(sys.argv[1])[:1])
