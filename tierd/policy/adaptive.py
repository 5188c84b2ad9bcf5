"""The adaptive policy: it learns from the traffic which chains come back, and keeps those.

It works on runs of blocks, never on single blocks. It learns how likely each class of run is to be
used again at each age, and evicts the leaves with the fewest expected hits for their room. A hit
saves work in proportion to a block's size, so size does not change that order.

This file decides what to evict: `Adaptive` picks the victims, and `Guard` limits how far it may
leave LRU's order. `history.py` keeps the runs, and `model.py` estimates their worth.
"""

import math
from collections import deque
from heapq import heappop, heappush
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Fingerprints, Handles, every, leading, some, unique, without_repeats
from tierd.core.columns import column
from tierd.policy.base import Facts, Learned, Marks, Use
from tierd.policy.history import NO_BLOCKS, ROWS, Ghosts, History, Numbers, Progress, Queue, Run
from tierd.policy.lru import Lru

_MAX_STEPS = 128  # One call evicts from, or forgets, at most this many runs.
_MAX_VICTIMS = 2048  # One call evicts at most this many blocks.
_FEW_VICTIMS = 32  # Up to this many, a loop over blocks is faster than NumPy.

_SPARE_SHARE = 0.003  # This share of LRU's hits may be lost.
_MAX_WON = 4  # Winnings count up to this many times the tier's contents, so old ones excuse little.
_FADE = 1 - 1 / 5000  # Each use fades the trial's record by this factor.
# The trial's lead counts beyond this many standard deviations. It takes more where one use fills
# much of the tier, since a few lucky uses then make a lead, and one bad use loses a loan.
_DEVIATIONS, _DEVIATIONS_PER_TIER = 1.75, 16
_MAX_LOAN = 32  # A loan is at most this many times the part of the lead that counts.


class Adaptive:
    """Evicts the leaves of the run that is worth least, as far as the guard allows.

    An LRU underneath knows every resident block. It evicts the expendable blocks first: those that
    are stranded, or are in no known run. It also decides when no run has a leaf to give.

    A lower tier keeps its copy of a block in RAM for as long as LRU would, or while it is pinned.
    A restart, and a get that is longer than RAM, need that copy. Keeping it longer wastes room.
    """

    def __init__(self, facts: Facts, number: int = 0) -> None:
        self._facts = facts
        self._lru = Lru(facts, number)
        self._ghosts = facts.shared(Ghosts)
        self.history = History(self._ghosts)
        self._guard = Guard(self.history)
        self._queue = Queue(self.history)
        # This has each block's run, from its use until the tier evicts it or the index drops it.
        self._run = facts.cleared_column("run", np.int64)
        self._expendable = facts.column("expendable", np.uint8)
        self._resident = self._bytes = self._expendables = 0
        self._expected = 0  # Until the tier is full again, the history covers this many blocks.
        self._keeps_ghosts = number == 0  # The tier's policies share them, so only one saves them.
        self._held: set[int] = set()  # These runs left the queue because of holds, or RAM's copies.
        self._trunks: set[int] = set()  # These left it because their blocks have children.
        self._latest: Use | None = None

    def learn(self, use: Use, handles: Handles) -> None:
        history, self._latest = self.history, use
        progress: Progress | None = use.states.get(self)
        if progress and progress.body.number not in history.runs:
            progress = None
        if progress:  # Blocks that this use or a later one has touched are not counted again.
            handles = handles[self._run[handles] < progress.body.number]
        if not len(handles):
            return
        if not progress:
            self._guard.begin(self._bytes)
            progress = use.states[self] = history.begin(self._facts.size.item(handles.item(0)))
            handles = self._with_ancestors(handles)
        here, numbers, body = self._lru.has(handles), self._run[handles], progress.body
        resident = handles if every(here) else handles[here]
        if progress.new:  # No block that follows a new one can be a ghost.
            numbers *= here
        elif len(resident) < len(handles):
            self._find_ghosts(handles, numbers, body.number)
        self._run[handles] = body.number
        if len(resident):
            self._set_expendable(resident, False)
            body.blocks = _joined(body.blocks, resident)
        owners = history.owners(numbers) if len(resident) or not progress.new else []
        self._take_over(progress, handles, owners)
        history.classify(progress)
        self._arrived(body)
        self._forget_oldest()

    def chance(self, handles: Handles) -> float:
        history = self.history
        if not len(handles) or not (run := history.runs.get(int(self._run[handles[-1]]))):
            return 1.0
        return history.model.chance_of(run.kind, history.now - run.time)

    def add(self, handles: Handles, stranded: bool) -> None:
        if not len(handles):
            return
        self._bytes += len(handles) * self._facts.size.item(handles.item(0))
        if self._latest is None:  # With no use reported yet, they are from before the start.
            self._enter(handles, stranded, expendable=True)
            return
        owners = self.history.owners(self._run[handles])
        if sum(stop - start for _, start, stop in owners) < len(handles):
            self.learn(Use(), handles)  # Their use was never reported, or is forgotten.
            owners = self.history.owners(self._run[handles])
        self._enter(handles, stranded, expendable=stranded)
        for run, start, stop in () if stranded else owners:
            run.blocks = _joined(run.blocks, handles[start:stop])
            self._arrived(run)

    def use(self, handles: Handles) -> None:
        self._lru.use(handles)

    def backdate(self, handles: Handles, after: int) -> None:
        """They leave their runs, which would make them look new. The LRU then decides."""
        self._lru.backdate(handles, after)
        runs = self._runs_of(self._run[handles])
        self._run[handles] = 0
        self._set_expendable(handles, True)
        for run in runs:
            self._drop_departed(run)
            self._guard.removed(run)

    def remove(self, handles: Handles) -> None:
        self._lru.remove(handles)
        for run, _ in self._left(handles):
            self._guard.removed(run)

    def released(self, handles: Handles) -> None:
        self._lru.released(handles)
        if self._held:
            self._requeue(self._held, unique(self._run[handles]).tolist())

    def evict(self, size: int, count: int) -> Handles | None:
        victims: Handles | None = NO_BLOCKS
        self._expected = 0
        if self._expendables:
            victims = self._lru.evict(size, count, only=self._expendable.data)
        if victims is not None and not len(victims):
            if (chosen := self._evict_cheapest(size, min(count, _MAX_VICTIMS))) is not None:
                return chosen
            victims = self._lru.evict(size, count)
        for run, gone in () if victims is None else self._left(victims):
            self._guard.evicted(run, gone)
        return victims

    def save(self, whole: bool) -> Learned:
        ghosts = self._ghosts.save() if whole and self._keeps_ghosts else {}
        return self.history.save(whole) | ghosts | {"guard": self._guard.save()}

    def load(self, learned: Learned) -> None:
        if "guard" in learned:
            self.history.load(learned)
            self._ghosts.load(learned)
            self._guard.load(learned["guard"])

    def marks(self, handles: Handles) -> Marks:
        marks: Marks = self._run[handles] * (self._expendable[handles] == 0)
        return marks

    def expect(self, prints: Fingerprints, marks: Marks) -> None:
        """They count as evicted meanwhile, so a use that comes first still finds their runs."""
        self._ghosts.add(prints, marks)
        self._expected += len(marks)

    def restore(self, handles: Handles, marks: Marks) -> None:
        if self._expected:
            self._ghosts.take(self._facts.fingerprints(handles))
        owners = self.history.owners(np.maximum(marks, self._run[handles]))
        self._run[handles] = 0
        for run, start, stop in owners:
            self._run[handles[start:stop]] = run.number
            run.blocks = _joined(run.blocks, handles[start:stop])
            self._arrived(run)
        self._bytes += self._size_of(handles)
        self._enter(handles, stranded=True, expendable=False)
        self._set_expendable(handles[self._run[handles] == 0], True)

    def _enter(self, handles: Handles, stranded: bool, expendable: bool) -> None:
        self._lru.add(handles, stranded)
        self._resident += len(handles)
        if expendable:
            self._set_expendable(handles, True)

    def _find_ghosts(self, handles: Handles, numbers: Numbers, below: int) -> None:
        """Fills in the run of each block that has none, if the block is a ghost."""
        unknown, prints = (numbers == 0).nonzero()[0], self._facts.fingerprints
        # The blocks after a new one are new too. It asks for two, in case the table has lost one.
        if self._ghosts.has_any(prints(handles[unknown[:2]])):
            ghosts = self._ghosts.take(prints(handles[unknown]))
            numbers[unknown] = ghosts * (ghosts < below)

    def _size_of(self, handles: Handles) -> int:
        return int(np.add.reduce(self._facts.size[handles]))

    def _arrived(self, run: Run) -> None:
        if count := len(run.blocks):
            self._queue.add(run, count)
            self._guard.arrived(run)

    def _set_expendable(self, handles: Handles, expendable: bool) -> None:
        """Also counts the expendable blocks, so that eviction skips the search if there is none."""
        if expendable or self._expendables:
            before = int(np.count_nonzero(self._expendable[handles]))
            self._expendables += expendable * len(handles) - before
            self._expendable[handles] = expendable

    def _with_ancestors(self, handles: Handles) -> Handles:
        """Adds the earlier blocks of the parent's run: the engine used them from its own cache."""
        parent = self._facts.parent.item(handles.item(0))
        if parent and (run := self.history.runs.get(self._run.item(parent))):
            for at in (run.blocks == parent).nonzero()[0].tolist():
                before = run.blocks[: at + 1]
                if some(self._run[handles] == run.number):  # Otherwise the two cannot overlap.
                    before = before[~np.isin(before, handles)]
                return np.concatenate((before, handles))
        return handles

    def _take_over(
        self, progress: Progress, handles: Handles, owners: list[tuple[Run, int, int]]
    ) -> None:
        """Moves blocks from their former runs to the use, and settles which of them are shared."""
        history, above, done = self.history, self._facts.above, 0
        self._guard.grew(progress, len(handles))
        history.grow(progress.body, len(handles))
        shared: list[Handles] = []
        counts: dict[Run, tuple[int, int]] = {}  # It has the blocks taken, and those from above.
        for run, start, stop in owners:
            if not progress.new:
                if run is not progress.last:
                    shared += (
                        [*progress.taken, handles[done:start]] if start > done else progress.taken
                    )
                    progress.last, progress.last_owned = run, run.owned
                    progress.covered, progress.taken, done = 0, [], start
                progress.covered += stop - done
                progress.taken.append(handles[done:stop])
                done = stop
            count, served = counts.get(run, (0, 0))
            served += 0 if above is None else int(np.count_nonzero(above.here[handles[start:stop]]))
            counts[run] = count + stop - start, served
        progress.new += len(handles) - done
        if progress.new:
            shared += [] if progress.continues else progress.taken
            progress.taken = []
        for run, (count, served) in counts.items():
            history.reuse(run, count)
            self._guard.reused(progress, run, count, self._drop_departed(run), served)
        if shared:
            moved = shared[0] if len(shared) == 1 else without_repeats(np.concatenate(shared))
            if len(moved := self._own(progress.body, moved)):
                self._share(progress, moved)

    def _share(self, progress: Progress, handles: Handles) -> None:
        body, shared = progress.body, progress.shared
        self._run[handles] = shared.number
        self.history.grow(body, -len(handles))
        self.history.grow(shared, len(handles))
        if moved := self._drop_departed(body):
            self._guard.removed(body)
        resident = handles if moved == len(handles) else handles[self._lru.has(handles)]
        shared.blocks = _joined(shared.blocks, resident)
        self._arrived(shared)

    def _forget_oldest(self) -> None:
        for _ in range(_MAX_STEPS):
            if not (run := self.history.forget_one(max(self._resident, self._expected))):
                return
            if len(run.blocks):
                self._set_expendable(run.blocks, True)
                run.blocks = NO_BLOCKS
                self._queue.update(run, 0)
            self._held.discard(run.number)
            self._trunks.discard(run.number)
            self._guard.forget(run)

    def _evict_cheapest(self, size: int, count: int) -> Handles | None:
        """Evicts from the cheapest runs. Returns None if it leaves the choice to the LRU."""
        guard, queue, latest = self._guard, self._queue, self._latest
        if not (cheapest := queue.cheapest()):
            return None
        guard.make_room(min(size, count * cheapest[0].size))
        most = guard.most_at_stake(self._bytes)
        progress: Progress | None = latest.states.get(self) if latest and latest.storing else None
        own = (progress.body, progress.shared) if progress else ()  # A put spares its own chain.
        victims, numbers, spared, choice = [], [], [], None
        for _ in range(_MAX_STEPS):
            if size <= 0 or count <= 0 or not (choice := self._next_victims(most)):
                break
            run, allowed = choice
            if run in own:
                queue.update(run, 0)
                spared.append(run)
                continue
            leaves, freed = self._evict_leaves(run, size, min(count, allowed))
            if len(leaves):
                guard.evicted(run, len(leaves))
                victims.append(leaves)
                numbers.append(run.number)
                size, count, self._bytes = size - freed, count - len(leaves), self._bytes - freed
        for run in spared:
            queue.add(run, len(run.blocks))
        if not victims:
            return NO_BLOCKS if choice else None
        gone = victims[0] if len(victims) == 1 else np.concatenate(victims)
        self._make_ghosts(gone, np.array(numbers).repeat(list(map(len, victims))))
        return gone

    def _next_victims(self, most_at_stake: float) -> tuple[Run, int] | None:
        """The cheapest run that the guard lets it evict from, and how many blocks may go."""
        lru, cut, above = self._guard.lru, self._guard.cut, self._facts.above
        while cut and above:
            run = cut.popleft()
            if len(run.blocks) and lru.extra_of[run.row] < 0 and above.here[run.blocks[-1]]:
                return run, -lru.extra_of[run.row]
        if not (cheapest := self._queue.cheapest()):
            return None
        run, is_tip = cheapest
        allowed = max(0, int((most_at_stake - lru.only_here) // run.size))
        if allowed := allowed + max(0, -lru.extra_of[run.row]):
            return run, 1 if is_tip else allowed
        dropped = self._queue.cheapest_below_zero(lru.extras)  # LRU has evicted from this run.
        return (dropped, -lru.extra_of[dropped.row]) if dropped else None

    def _evict_leaves(self, run: Run, size: int, count: int) -> tuple[Handles, int]:
        """Takes leaves off the run and the LRU, and returns them with their size.

        A run that has none to give leaves the queue.
        """
        facts, children, blocks = self._facts, self._lru.children, run.blocks
        last, for_ram = blocks.item(-1), None  # The second marks the blocks that stay for RAM.
        if facts.above and (dropped := -self._guard.lru.extra_of[run.row]) > 0:
            count, for_ram = min(count, dropped), facts.above.holds
        elif facts.above:
            for_ram = facts.above.here
        if children.item(last) or facts.holds.item(last) or (for_ram is not None and for_ram[last]):
            leaves, held = children[blocks] == 0, facts.holds[blocks] != 0
            if for_ram is not None:
                held |= for_ram[blocks] != 0
            if not len(free := (leaves & ~held).nonzero()[0]):
                self._queue.update(run, 0)
                self._trunks.add(run.number)
                if some(leaves):
                    self._held.add(run.number)
                return NO_BLOCKS, 0
            blocks = blocks[: free[-1] + 1]
        upward = blocks[: -1 - min(count, -(-size // run.size)) : -1]
        if for_ram is not None:
            upward = upward[: leading(for_ram[upward] == 0)]
        if len(upward) <= _FEW_VICTIMS:
            count, freed = self._lru.remove_leaves(upward.tolist(), size)
        else:
            rest, sizes = upward[1:], facts.size[upward].cumsum()
            needed = (children[rest] - (facts.parent[upward[:-1]] == rest)) | facts.holds[rest]
            stops = (needed | (sizes[:-1] >= size)).nonzero()[0]
            count = stops.item(0) + 1 if len(stops) else len(upward)
            freed = sizes.item(count - 1)
            self._lru.remove(blocks[-count:])
        leaves = blocks[-count:]
        if blocks is run.blocks:
            run.blocks = blocks[:-count] if count < len(blocks) else NO_BLOCKS
        else:
            run.blocks = np.concatenate((blocks[:-count], run.blocks[len(blocks) :]))
        self._queue.update(run, len(run.blocks))
        if (parent := self._run.item(facts.parent.item(leaves.item(0)))) in self._trunks:
            self._requeue(self._trunks, [parent])
        return leaves, freed

    def _left(self, handles: Handles) -> list[tuple[Run, int]]:
        """Records that the LRU has dropped these blocks. Returns how many each run has lost."""
        numbers = self._run[handles]
        self._make_ghosts(handles, numbers)
        self._bytes -= self._size_of(handles)
        if self._trunks:
            self._requeue(self._trunks, self._run[self._facts.parent[handles]].tolist())
        return [(run, self._drop_departed(run)) for run in self._runs_of(numbers)]

    def _runs_of(self, numbers: Numbers) -> list[Run]:
        known = self.history.runs
        return [known[number] for number in set(numbers.tolist()) if number in known]

    def _make_ghosts(self, handles: Handles, numbers: Numbers) -> None:
        self._ghosts.add(self._facts.fingerprints(handles), numbers)
        self._run[handles] = 0
        self._set_expendable(handles, False)
        self._resident -= len(handles)

    def _requeue(self, aside: set[int], numbers: list[int]) -> None:
        """Puts those of the runs that are set aside back in the queue."""
        for number in aside.intersection(numbers):
            aside.remove(number)
            run = self.history.runs[number]
            self._queue.add(run, len(run.blocks))

    def _drop_departed(self, run: Run) -> int:
        """Takes off the run the blocks that are no longer its own, and returns their number."""
        if before := len(run.blocks):
            run.blocks = self._own(run, run.blocks)
            self._queue.update(run, len(run.blocks))
        return before - len(run.blocks)

    def _own(self, run: Run, handles: Handles) -> Handles:
        own: Handles = handles[self._run[handles] == run.number]
        return own if len(own) else NO_BLOCKS


def _joined(first: Handles, second: Handles) -> Handles:
    """A new array, so that a run never keeps a caller's longer one alive."""
    return np.concatenate((first, second)) if len(first) else second.copy()


class Shadow:
    """A cache that exists only as counts. It has the tier's size, and evicts runs from their ends.

    It stores how it differs from the tier, so it need not hear of blocks that come or are purged.
    """

    def __init__(self) -> None:
        self.extras = column(np.int32, ROWS)  # It has this many more blocks of each row's run.
        self.extra_of = self.extras.data
        self.excess = 0  # It has this many more bytes than the tier.
        self.only_here = 0  # It has this many bytes that the tier has not.

    def count(self, run: Run) -> int:
        return len(run.blocks) + self.extra_of[run.row]

    def shift(self, run: Run, count: int) -> None:
        old = self.extra_of[run.row]
        new = self.extra_of[run.row] = old + count
        self.excess += count * run.size
        self.only_here += ((new if new > 0 else 0) - (old if old > 0 else 0)) * run.size

    def take(self, run: Run, count: int, resident: int) -> int:
        """A use has taken the run's first blocks, `resident` from the tier. Returns the hits."""
        hits = max(0, min(count, self.count(run) + resident))
        if hits != resident:
            self.shift(run, resident - hits)
        return hits


class Guard:
    """Keeps the policy from getting fewer hits than LRU.

    It follows which blocks LRU would have. A block that LRU has and the tier has not is *at stake*:
    it can cost one hit, after which both have it again. Evicting a block that LRU has dropped puts
    nothing at stake, and a full tier always has such a block to give. So a policy that never has
    more at stake than it has already won over LRU cannot fall behind, whatever the traffic does.

    That rule alone could never start. So the policy may also stake:
    - 0.3% of LRU's hits. It then gets at least 0.997 times as many, still on any traffic.
    - a loan, if a *trial* has beaten LRU by more than luck explains. The trial is the same policy
      with no guard, run on counts alone. A loan is the only way to fall below 0.997: the traffic
      must turn against the policy after the trial has won, and before the tier has won as much.

    All amounts are in bytes.
    """

    def __init__(self, history: History) -> None:
        self.lru, self._trial = Shadow(), Shadow()
        self.cut = deque[Run](maxlen=_MAX_STEPS)  # LRU has lately evicted from these runs.
        self._history = history
        self._oldest: list[int] = []  # This is a heap of the numbers of the runs that LRU has.
        self._in_heap: set[int] = set()
        self._cheapest = Queue(history)  # This has the trial's runs.
        self._won = 0.0  # The tier's hits less LRU's, plus the spare share.
        # These sum what the trial won or lost against LRU in each use, and its square.
        self._lead = self._variance = 0.0
        self._used = self._used_squared = 0.0  # These sum the size of each use, and its square.
        self._lru_hit = self._lru_dropped = 0.0  # These tell how the bodies in LRU have ended.

    def begin(self, tier_bytes: int) -> None:
        """Call this before each use."""
        if self.lru.excess > 0 or self._trial.excess > 0:
            self.make_room(0)
        self._won = min(self._won, _MAX_WON * tier_bytes)
        self._lead = max(self._lead * _FADE, -tier_bytes)
        self._variance *= _FADE * _FADE
        self._used *= _FADE
        self._used_squared *= _FADE
        self._lru_hit *= _FADE
        self._lru_dropped *= _FADE

    def grew(self, progress: Progress, count: int) -> None:
        """Notes that a use is about to get this many more blocks."""
        body = progress.body
        before, more = (body.length + progress.shared.length) * body.size, count * body.size
        self._used += more
        self._used_squared += (before + more) ** 2 - before**2

    def arrived(self, run: Run) -> None:
        """Notes that the run has more blocks on the tier."""
        if run.number not in self._in_heap:
            self._in_heap.add(run.number)
            heappush(self._oldest, run.number)
        self._cheapest.add(run, self._trial.count(run))

    def reused(self, progress: Progress, run: Run, count: int, resident: int, above: int) -> None:
        """Notes that a use has taken `count` blocks from the run, of which the tier had some.

        A faster tier had `above` of them, so having those wins nothing. Lacking them still counts
        as a loss: the tier does not get them back, and may be asked for them later.
        """
        lru, trial = self.lru.take(run, count, resident), self._trial.take(run, count, resident)
        self._cheapest.update(run, self._trial.count(run))
        self._won += (_gain(resident, lru, above) + _SPARE_SHARE * lru) * run.size
        self._lru_hit += lru * run.size * (run.number % 2)
        if lead := _gain(0 if progress.trial_missed else trial, lru, above) * run.size:
            old, new = progress.trial_lead, progress.trial_lead + lead
            progress.trial_lead = new
            self._lead += lead
            self._variance += new * new - old * old
        progress.trial_missed |= trial < count and above < count

    def evicted(self, run: Run, count: int) -> None:
        self.lru.shift(run, count)
        self._trial.shift(run, count)

    def removed(self, run: Run) -> None:
        """Notes that blocks of the run have left for a reason that LRU would have obeyed too."""
        for shadow in (self.lru, self._trial):
            if (count := shadow.count(run)) < 0:
                shadow.shift(run, -count)

    def forget(self, run: Run) -> None:
        for shadow in (self.lru, self._trial):
            if extra := shadow.extra_of[run.row]:
                shadow.shift(run, -extra)
        self._cheapest.update(run, 0)
        while self._oldest and self._oldest[0] <= run.number:
            self._in_heap.remove(heappop(self._oldest))

    def make_room(self, size: int) -> None:
        """Cuts both shadows to what the tier will have once it has evicted `size` bytes."""
        lru, trial, runs = self.lru, self._trial, self._history.runs
        while (excess := lru.excess + size) > 0 and self._oldest:
            has = lru.count(run := runs[self._oldest[0]])
            if (count := min(has, -(-excess // run.size))) > 0:
                lru.shift(run, -count)
                self._lru_dropped += count * run.size
                self.cut.append(run)
            if count == has:
                self._in_heap.remove(heappop(self._oldest))
        while (excess := trial.excess + size) > 0 and (cheapest := self._cheapest.cheapest()):
            run, is_tip = cheapest
            has = trial.count(run)
            trial.shift(run, -(count := min(has, 1 if is_tip else -(-excess // run.size))))
            self._cheapest.update(run, has - count)

    def most_at_stake(self, tier_bytes: int) -> float:
        if self._lead < 0:  # Then LRU's order is the better one.
            return 0
        filled = min(1, self._used_squared / max(1, self._used * tier_bytes))  # By a typical use.
        luck = (_DEVIATIONS + _DEVIATIONS_PER_TIER * filled) * math.sqrt(max(0, self._variance))
        # The fewer of its blocks LRU hits, the less of a stake is lost. At half, the loan is 0.
        odds = (self._lru_dropped - self._lru_hit) / (2 * self._lru_hit + 1)
        return self._won + max(0, self._lead - luck) * min(max(0, odds), _MAX_LOAN)

    def save(self) -> NDArray[Any]:
        trial, uses = (self._lead, self._variance), (self._used, self._used_squared)
        return np.array([self._won, *trial, *uses, self._lru_hit, self._lru_dropped])

    def load(self, saved: NDArray[Any]) -> None:
        """The shadows start again from the blocks that the tier gets back."""
        self._won, self._lead, self._variance, *rest = saved.tolist()
        self._used, self._used_squared, self._lru_hit, self._lru_dropped = rest


def _gain(hits: int, lru: int, above: int) -> int:
    return hits - lru if hits <= lru or above <= lru else max(0, hits - above)
