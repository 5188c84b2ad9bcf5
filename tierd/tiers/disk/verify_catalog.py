"""A script that checks every page of a catalog, and prints the first problem.

LMDB trusts its file: a zeroed page aborts the process, and a truncated file raises SIGBUS. Its
verifier is pure Python and would starve the event loop from a thread, so it gets its own process.
"""

import sys

import lmdb.verify


def problems(path: str) -> list[str]:
    with open(path, "rb") as file:  # This fills the page cache, since the verifier reads at random.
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
