"""The adaptive policy: it learns from the traffic which chains come back, and keeps those.

It works on runs of blocks, never on single blocks. It learns how likely each class of run is to be
used again at each age, and evicts the leaves with the fewest expected hits for their room. A hit
saves work in proportion to a block's size, so size does not change that order.

This file ties the runs to the blocks on the tier. `history.py` keeps the runs, `model.py` estimates
their worth, and `guard.py` limits how far the policy may leave LRU's order.
"""

import numpy as np

from tierd.core.blocks import Fingerprints, Handles, Mask, every, some, unique, without_repeats
from tierd.policy.base import Facts, Learned, Marks, Use
from tierd.policy.guard import Guard
from tierd.policy.history import NO_BLOCKS, Ghosts, History, Numbers, Progress, Queue, Run
from tierd.policy.lru import Lru

_MAX_STEPS = 128  # One call evicts from, or forgets, at most this many runs.
_MAX_VICTIMS = 2048  # One call evicts at most this many blocks.
_FEW_VICTIMS = 32  # Up to this many, a loop over blocks is faster than NumPy.


class Adaptive:
    """Evicts the leaves of the run that is worth least, as far as the guard allows.

    An LRU underneath knows every resident block. It evicts the expendable blocks first: those that
    are stranded, or are in no known run. It also decides when no run has a leaf to give.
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
        self._held: set[int] = set()  # These runs left the queue because of holds.
        self._trunks: set[int] = set()  # These left it because their blocks have children.
        self._latest: Use | None = None

    def learn(self, use: Use, handles: Handles, above: Mask | None = None) -> None:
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
        self._take_over(progress, handles, owners, above)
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
        self._lru.backdate(handles, after)

    def remove(self, handles: Handles) -> None:
        self._lru.remove(handles)
        for run, _ in self._left(handles):
            self._guard.removed(run)

    def released(self, handles: Handles) -> None:
        self._lru.released(handles)
        if self._held:
            self._requeue(self._held, unique(self._run[handles]))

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
        self,
        progress: Progress,
        handles: Handles,
        owners: list[tuple[Run, int, int]],
        above: Mask | None,
    ) -> None:
        """Moves blocks from their former runs to the use, and settles which of them are shared."""
        history, done = self.history, 0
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
            served += 0 if above is None else int(np.count_nonzero(above[handles[start:stop]]))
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
            if gone := len(leaves):
                guard.evicted(run, gone)
                victims.append(leaves)
                numbers += [run.number] * gone
                size, count, self._bytes = size - freed, count - gone, self._bytes - freed
        for run in spared:
            queue.add(run, len(run.blocks))
        if not victims:
            return NO_BLOCKS if choice else None
        gone = victims[0] if len(victims) == 1 else np.concatenate(victims)
        self._make_ghosts(gone, np.array(numbers))
        return gone

    def _next_victims(self, most_at_stake: float) -> tuple[Run, int] | None:
        """The cheapest run that the guard lets it evict from, and how many blocks may go."""
        if not (cheapest := self._queue.cheapest()):
            return None
        (run, is_tip), lru = cheapest, self._guard.lru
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
        if children.item(last := blocks.item(-1)) or facts.holds.item(last):
            leaves, held = children[blocks] == 0, facts.holds[blocks] != 0
            if not len(free := (leaves & ~held).nonzero()[0]):
                self._queue.update(run, 0)
                self._trunks.add(run.number)
                if some(leaves):
                    self._held.add(run.number)
                return NO_BLOCKS, 0
            blocks = blocks[: free[-1] + 1]
        upward = blocks[: -1 - min(count, -(-size // run.size)) : -1]
        if len(upward) <= _FEW_VICTIMS:
            count, freed = self._lru.remove_leaves(upward.tolist(), size)
        else:
            above, sizes = upward[1:], facts.size[upward].cumsum()
            needed = (children[above] - (facts.parent[upward[:-1]] == above)) | facts.holds[above]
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
        self._requeue_parents(leaves)
        return leaves, freed

    def _left(self, handles: Handles) -> list[tuple[Run, int]]:
        """Records that the LRU has dropped these blocks. Returns how many each run has lost."""
        numbers, known = self._run[handles], self.history.runs
        self._make_ghosts(handles, numbers)
        self._bytes -= self._size_of(handles)
        self._requeue_parents(handles)
        runs = (known[number] for number in set(numbers.tolist()) if number in known)
        return [(run, self._drop_departed(run)) for run in runs]

    def _make_ghosts(self, handles: Handles, numbers: Numbers) -> None:
        self._ghosts.add(self._facts.fingerprints(handles), numbers)
        self._run[handles] = 0
        self._set_expendable(handles, False)
        self._resident -= len(handles)

    def _requeue_parents(self, handles: Handles) -> None:
        if self._trunks:
            self._requeue(self._trunks, self._run[self._facts.parent[handles]])

    def _requeue(self, aside: set[int], numbers: Numbers) -> None:
        """Puts those of the runs that are set aside back in the queue."""
        for number in aside.intersection(numbers.tolist()):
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
