"""A script that reads every page of a catalog.

LMDB trusts its file: a zeroed page aborts the process, and a truncated file is a SIGBUS. That must
happen to a child, or the daemon would crash at every start.
"""

import os
import resource
import sys

import lmdb

DAMAGED = 3  # the exit status
DAMAGE = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)


def main(path: str) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        environment = lmdb.open(
            path, subdir=False, readonly=True, lock=False, max_dbs=2, lib_version=0
        )
        with environment.begin() as transaction:
            for name, _ in list(transaction.cursor()):
                for _ in transaction.cursor(environment.open_db(bytes(name), transaction)):
                    pass
        with open(os.devnull, "wb") as nowhere:  # this also reads the list of free pages
            environment.copyfd(nowhere.fileno(), compact=True)
    except DAMAGE:
        return DAMAGED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
