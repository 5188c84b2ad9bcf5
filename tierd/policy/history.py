"""The adaptive policy's memory of recent uses, as runs of blocks, and the order of their worth.

Each use of a chain is cut into two runs. The body belongs to one conversation: it has the new
blocks, and those of the turn that the use continues. The blocks before the body, such as a system
prompt, form the shared run. Time is counted in uses, so that a replay and a live daemon agree.

`History` keeps the runs, `Queue` finds the cheapest, and `Ghosts` recognises evicted blocks.
"""

import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Fingerprints, Handles, runs
from tierd.core.columns import column
from tierd.policy.base import Learned
from tierd.policy.model import (
    ANY_BODY,
    BUCKET_OF,
    BUCKETS,
    MAX_AGE,
    MAX_CLASSES,
    SHARED,
    ReuseModel,
)

Numbers = NDArray[np.int64]

MAX_RUNS = 2 * (MAX_AGE - 1)
# A use has three rows in the columns: for its body's tip, its body and its shared run. Runs are
# forgotten oldest first, so the rows are reused in a circle.
ROWS = 3 * MAX_AGE
_KNOWN_PER_RESIDENT = 32  # The history covers this many blocks for each block on the tier.
_FEWEST_RESIDENT = 16  # An emptied tier counts as having this many, so it keeps some history.
_FIT_EVERY = 64  # At least this many uses pass between two fits of the model.
_ROWS_PER_USE = 32  # A queue sorts this many rows for each use, on average.
_HEAP_ROWS = 128

_BUCKET_BITS, _WAYS, _TAG_BITS = 18, 4, 24  # These give the shape of the ghosts' hash table.
_BUCKET_MASK, _TAG_MASK = (1 << _BUCKET_BITS) - 1, (1 << _TAG_BITS) - 1
_MAX_GHOSTS = (_WAYS << _BUCKET_BITS) // 2

NO_BLOCKS: Handles = np.zeros(0, np.int64)
_BUCKET_BY_ROWS = BUCKET_OF.repeat(3)
_BUCKET = BUCKET_OF.data
_SAVED = attrgetter("number", "time", "kind", "turn", "length", "owned", "size")


@dataclass(slots=True, eq=False)
class Run:
    """Blocks that one use touched together. A block belongs to the last run that used it."""

    number: int  # A later run has a higher number. A body's is odd.
    time: int
    kind: int = SHARED  # This is the run's class.
    turn: int = 0
    length: int = 0
    owned: int = 0  # This many of its blocks, resident or evicted, are in no later run.
    size: int = 1  # Each of its blocks has this size.
    row: int = 0
    blocks: Handles = field(default_factory=lambda: NO_BLOCKS)  # These are still on the tier.

    @property
    def has_tip(self) -> bool:
        return self.kind != SHARED and self.length > 1

    @property
    def share(self) -> float:
        """How much of it, apart from its tip, still awaits a reuse."""
        tip = self.has_tip
        return (self.owned - tip) / (self.length - tip) if self.owned else 0.0


@dataclass(slots=True)
class Progress:
    """How far one use has got. Until its first new block, the cut between its runs may move."""

    body: Run
    shared: Run
    new: int = 0  # This many of its blocks were never seen before.
    last: Run | None = None  # Its last known block came from this run.
    last_owned: int = 0  # That run owned this many blocks when the use reached it.
    covered: int = 0  # The use took this many blocks from that run.
    taken: list[Handles] = field(default_factory=list)  # These are the blocks that it took.
    trial_lead: int = 0  # The guard's trial would have hit this many more bytes of it than LRU.
    trial_missed: bool = False  # The trial lacked a block of it, so it could hit no later one.

    @property
    def continues(self) -> bool:
        """Whether the use is the next turn of `last`'s conversation: it took half or more."""
        last = self.last
        return last is not None and last.kind != SHARED and 2 * self.covered >= self.last_owned


class History:
    """Remembers one tenant's recent runs, and tells the model which of them were used again."""

    def __init__(self, ghosts: "Ghosts") -> None:
        self.now = self.fits = 0
        self.known = 0  # The runs own this many blocks, resident or evicted.
        self.runs: OrderedDict[int, Run] = OrderedDict()  # The oldest comes first.
        self.run_at: dict[int, Run] = {}  # The keys are rows. A tip's run is in the next row.
        self.model = ReuseModel()
        self._ghosts = ghosts
        self._next_fit = _FIT_EVERY
        self._serials = column(np.int64, ROWS)  # A row's serial rises by 3 with each use.
        # A rank sorts as the model's worth does, and is a multiple of ROWS. Each class has one for
        # each bucket of age for its tips, and then as many for its runs.
        self._ranks = column(np.int64, MAX_CLASSES * 2 * BUCKETS)
        self._rank_offsets = column(np.int64, ROWS)  # Each row's ranks start here.
        # These hold each run's class and waiting share, as of the last fit. Reading all the runs
        # again would stall the event loop for milliseconds.
        self._kinds, self._shares = column(np.int64, ROWS), column(np.float64, ROWS)
        self._changed: set[Run] = set()
        self._serial_of, self._rank_offset_of = self._serials.data, self._rank_offsets.data
        self._rank_of = self._ranks.data

    def begin(self, size: int) -> Progress:
        """Starts a use, whose blocks have this size."""
        self.now += 1
        if self.now >= self._next_fit:
            self._fit()
        last = self._ghosts.last_run = self._ghosts.last_run + 2
        body, shared = Run(last - 1, self.now, size=size), Run(last, self.now, size=size)
        self._enter(body)
        self._enter(shared)
        return Progress(body, shared)

    def save(self, whole: bool) -> dict[str, NDArray[Any]]:
        saved = self.model.save() | {"clock": np.array([self.now, self._ghosts.last_run])}
        if whole:
            fields = itertools.chain.from_iterable(map(_SAVED, self.runs.values()))
            saved["_runs"] = np.fromiter(fields, np.int64).reshape(-1, 7)
        return saved

    def load(self, learned: Learned) -> None:
        """The runs may have been left out, to keep the file small."""
        self.now, last_run = learned["clock"].tolist()
        self._ghosts.last_run = max(self._ghosts.last_run, last_run)
        self.model.load(learned, with_runs="_runs" in learned)
        for fields in learned["_runs"].tolist() if "_runs" in learned else ():
            self._enter(run := Run(*fields))
            self._set_class(run, run.kind)
            self.known += run.owned
        if self.now >= _FIT_EVERY:
            self._fit()

    def owners(self, numbers: Numbers) -> list[tuple[Run, int, int]]:
        """The stretches of `numbers` that name a known run, with their starts and stops."""
        known, data = self.runs, numbers.tobytes()
        if data[8:] == data[:-8]:  # This is the usual case, of a single stretch.
            return [(run, 0, len(numbers))] if (run := known.get(numbers.item(0))) else []
        stretches = runs(numbers[1:] == numbers[:-1])
        return [(run, at, stop) for at, stop in stretches if (run := known.get(numbers.item(at)))]

    def reuse(self, run: Run, count: int) -> None:
        if count := min(count, run.owned):
            model, share = self.model, run.share
            run.owned -= count
            self.known -= count
            share -= run.share
            model.reused[run.kind, _BUCKET[self.now - run.time]] += share
            if run.has_tip:
                model.bodies_reused += share
                model.tips_reused += not run.owned
            self._changed.add(run)

    def grow(self, run: Run, count: int) -> None:
        count = max(count, -run.owned)
        run.length += count
        run.owned += count
        self.known += count
        self._changed.add(run)

    def classify(self, progress: Progress) -> None:
        body, last = progress.body, progress.last
        if last and progress.continues:
            body.turn, pause = last.turn + 1, max(0, body.time - last.time)
            fork = max(0, progress.last_owned - progress.covered)
        else:
            body.turn, pause, fork = 0, 0, int(last is not None and last.kind != SHARED)
        traits = _traits(body.turn, progress.new, pause, fork)
        self._set_class(body, self.model.classes.get(traits) or self._new_class(traits))

    def forget_one(self, resident: int) -> Run | None:
        """Forgets and returns the oldest run, if the history is over one of its bounds."""
        most = min(_KNOWN_PER_RESIDENT * max(resident, _FEWEST_RESIDENT), resident + _MAX_GHOSTS)
        if len(self.runs) <= 2 or (self.known <= most and len(self.runs) <= MAX_RUNS):
            return None
        _, run = self.runs.popitem(last=False)
        del self.run_at[run.row]
        if run.owned:
            self.model.forgotten[run.kind, _BUCKET[self.now - run.time]] += run.share
        self.known -= run.owned
        self._changed.discard(run)
        self._shares[run.row] = 0
        return run

    def keys(self, rows: Numbers) -> Numbers:
        """Numbers that sort the rows by their worth now. Among equals the oldest comes first.

        A key's remainder by ROWS is its row.
        """
        serials = self._serials[rows]
        buckets = _BUCKET_BY_ROWS[3 * self.now + 2 - serials]
        keys: Numbers = self._ranks[self._rank_offsets[rows] + buckets] + serials
        return keys

    def key(self, row: int) -> int:
        """Like `keys`, for one row."""
        serial = self._serial_of[row]
        return self._rank_of[self._rank_offset_of[row] + _BUCKET[self.now - serial // 3]] + serial

    def _enter(self, run: Run) -> None:
        serial = 3 * run.time + 2 - run.number % 2
        run.row = row = serial % ROWS
        self.runs[run.number] = self.run_at[row] = run
        self._serial_of[row], self._rank_offset_of[row] = serial, (2 * SHARED + 1) * BUCKETS
        if run.number % 2:
            self._serial_of[row - 1] = serial - 1

    def _new_class(self, traits: tuple[int, ...]) -> int:
        kind = self.model.classes[traits] = len(self.model.classes) + 2
        ranks = self._ranks.reshape(MAX_CLASSES, -1)
        ranks[kind] = ranks[ANY_BODY]
        return kind

    def _set_class(self, run: Run, kind: int) -> None:
        run.kind = kind
        self._changed.add(run)
        if kind != SHARED:
            self._rank_offset_of[run.row] = (2 * kind + 1) * BUCKETS
            self._rank_offset_of[run.row - 1] = 2 * kind * BUCKETS

    def _fit(self) -> None:
        kinds, shares = self._kinds.data, self._shares.data
        for run in self._changed:
            kinds[run.row], shares[run.row] = run.kind, run.share  # type: ignore[call-overload]
        self._changed.clear()
        waiting = (self._shares[: 3 * self.now + 3] != 0).nonzero()[0]
        ages = self.now - self._serials[waiting] // 3
        worth = self.model.fit(self._kinds[waiting], ages, self._shares[waiting]).ravel()
        # The bits of a float that is not negative sort as the float does.
        self._ranks[: len(worth)] = worth.view(np.int32).astype(np.int64) * ROWS
        self.fits += 1
        self._next_fit = self.now + max(_FIT_EVERY, len(self.runs) // (2 * _FIT_EVERY))


def _traits(turn: int, new: int, pause: int, fork: int) -> tuple[int, int, int, int]:
    """What sets the class of a body apart: its four arguments, each on a rough scale.

    The body added `new` blocks. In a later turn, `pause` is the number of uses since the turn
    before, and `fork` is how many of that turn's blocks it left behind. A first turn has a `fork`
    of 1 if it branches off another body.
    """
    bits = new.bit_length()
    growth = new if new < 4 else bits + 1 if bits < 7 else min((bits + 9) // 2, 10)
    if not turn:
        return 0, growth, 0, fork
    # The same growth means different things in a first, a second and a later turn.
    growth += 11 * min(turn, 2)
    return min(turn.bit_length(), 4), growth, ((1 + pause).bit_length() + 1) // 2, 2 + min(fork, 2)


class Queue:
    """The runs, and the tips, that one cache has. It gives them out cheapest first.

    Worth changes with age, so it sorts all its rows again after a few uses: the more rows, the more
    uses. In between, it keeps the cheapest in a heap, which new runs join.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._rows = column(bool, ROWS)
        self._has = self._rows.data
        self._sorted: Numbers = NO_BLOCKS  # These are the keys of all its rows at the last sort.
        self._heap: list[int] = []
        self._dearest = 0.0  # A key above this is left out of the heap.
        self._fits = self._sort_at = 0

    def update(self, run: Run, count: int) -> None:
        """Notes that the cache has the first `count` blocks of the run."""
        has, row = self._has, run.row
        has[row] = count > 0
        if run.kind != SHARED:
            has[row - 1] = count >= run.owned > 0 and run.length > 1

    def add(self, run: Run, count: int) -> None:
        """Like `update`, for a run that may be new to the queue, or may have a new class."""
        self.update(run, count)
        if self._heap and self._history.now < self._sort_at:
            for row in (run.row, run.row - 1) if run.kind != SHARED else (run.row,):
                if self._has[row] and (key := self._history.key(row)) <= self._dearest:
                    heappush(self._heap, key)
            if len(self._heap) > 4 * _HEAP_ROWS:
                self._heap = []

    def cheapest(self) -> tuple[Run, bool] | None:
        """Returns a run, and whether only its tip is meant. Either stays first until it goes."""
        history, heap = self._history, self._heap
        if history.now >= self._sort_at or history.fits != self._fits:
            heap = self._sort()
        while heap or (heap := self._sort()):
            if not self._has[row := heap[0] % ROWS]:
                heappop(heap)
            elif (key := history.key(row)) > heap[0]:
                heappop(heap)
                if key <= self._dearest:
                    heappush(heap, key)
            else:
                is_tip = row % 3 == 0
                return history.run_at[row + is_tip], is_tip
        return None

    def cheapest_below_zero(self, numbers: NDArray[Any]) -> Run | None:
        """Like `cheapest`, among the runs whose row in `numbers` is negative."""
        rows = self._sorted % ROWS
        for row in rows[numbers[rows] < 0][:_HEAP_ROWS].tolist():
            if self._has[row]:
                return self._history.run_at[row]
        return None

    def _sort(self) -> list[int]:
        history = self._history
        self._sorted = keys = history.keys(self._rows[: 3 * history.now + 3].nonzero()[0])
        keys.sort()
        heap: list[int] = keys[:_HEAP_ROWS].tolist()
        self._heap = heap
        self._dearest = self._heap[-1] if len(keys) > _HEAP_ROWS else math.inf
        self._fits, self._sort_at = history.fits, history.now + 1 + len(keys) // _ROWS_PER_USE
        return heap


class Ghosts:
    """Remembers which run each evicted block belonged to, in a hash table of fixed size.

    An entry packs a run's number above a few bits of the block's fingerprint. A full bucket loses
    the entry of its oldest run. A lost or mistaken entry only blurs the statistics.
    """

    def __init__(self) -> None:
        self.last_run = 0  # Runs are numbered from 1. The number 0 stands for no run.
        self._table = column(np.int64, _WAYS << _BUCKET_BITS, hashed=True).reshape(-1, _WAYS)
        self._entries = self._table.ravel().data

    def save(self) -> dict[str, NDArray[Any]]:
        taken = (table := self._table.ravel()) != 0
        return {"_ghost_places": np.packbits(taken), "_ghosts": table[taken]}

    def load(self, learned: Learned) -> None:
        if "_ghosts" in learned:
            taken = np.unpackbits(learned["_ghost_places"]).view(bool)
            self._table.ravel()[taken] = learned["_ghosts"]

    def add(self, fingerprints: Fingerprints, runs: Numbers) -> None:
        buckets, tags = _buckets_and_tags(fingerprints)
        ways = self._table.take(buckets, axis=0).argmin(axis=1)
        self._table.put(buckets * _WAYS + ways, runs << _TAG_BITS | tags)

    def has_any(self, fingerprints: Fingerprints) -> bool:
        """For a few blocks, this is much faster than `take`."""
        for each in fingerprints.tolist():
            tag, first = ~each >> _BUCKET_BITS & _TAG_MASK, (each & _BUCKET_MASK) * _WAYS
            for entry in self._entries[first : first + _WAYS]:
                if entry & _TAG_MASK == tag:
                    return True
        return False

    def take(self, fingerprints: Fingerprints) -> Numbers:
        """Forgets the blocks, and returns each one's run, or 0."""
        buckets, tags = _buckets_and_tags(fingerprints)
        entries = self._table.take(buckets, axis=0)
        found = ((entries & _TAG_MASK) == tags[:, None]).ravel().nonzero()[0]
        rows, runs = found // _WAYS, np.zeros(len(tags), np.int64)
        runs[rows] = entries.take(found) >> _TAG_BITS
        self._table.put(buckets[rows] * _WAYS + found % _WAYS, 0)
        return runs


def _buckets_and_tags(fingerprints: Fingerprints) -> tuple[Numbers, Numbers]:
    """Tags are inverted, so that the small numbers of a replay do not match an empty entry."""
    return fingerprints & _BUCKET_MASK, ~fingerprints >> _BUCKET_BITS & _TAG_MASK
