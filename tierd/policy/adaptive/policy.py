"""Evicts the leaves with the fewest expected hits for their room, as learned from the traffic.

It works on runs, never on single blocks. An LRU underneath knows every resident block. It takes
the spare ones, which are stranded or whose run is forgotten, and decides when no run can.
A hit saves work in proportion to a block's size, so size does not change the order.
"""

from collections.abc import Iterable

import numpy as np

from tierd.core.blocks import Handles, every, some, unique, without_repeats
from tierd.policy.adaptive.ghosts import Ghosts
from tierd.policy.adaptive.history import NO_BLOCKS, History, Progress, Run
from tierd.policy.adaptive.queues import Queues
from tierd.policy.adaptive.survival import bucket
from tierd.policy.base import Facts, Use
from tierd.policy.lru import Lru

_MAX_STEPS = 128
_MAX_VICTIMS = 2048  # of one step


class Adaptive:
    def __init__(self, facts: Facts, number: int = 0) -> None:
        self._facts = facts
        self._lru = Lru(facts, number)
        self._ghosts = facts.shared(Ghosts)
        self.history = History(self._ghosts)
        self._queues = Queues(self.history)
        self._run = facts.column("run", np.int64)  # of a block that is resident or on its way
        self._spare = facts.column("spare", np.uint8)
        self._resident = self._spares = 0
        self._held: set[int] = set()  # runs that left their queue because of holds
        self._latest = Use()

    def learn(self, use: Use, handles: Handles) -> None:
        history, self._latest = self.history, use
        progress: Progress | None = use.notes
        if progress and progress.body.number not in history.runs:
            progress = None
        if progress:  # what it, or a later use, has had already is not used again
            handles = handles[self._run[handles] < progress.body.number]
        if not len(handles):
            return
        if not progress:
            progress = use.notes = history.begin()
            self._queues.age()
            handles = self._with_implied(handles)
        here, numbers, body = self._lru.has(handles), self._run[handles], progress.body
        resident = handles if every(here) else handles[here]
        if progress.new:  # below a block that was never seen, there are no ghosts
            numbers *= here
        elif len(resident) < len(handles):
            absent = ~here if len(resident) else slice(None)
            ghosts = self._ghosts.take(self._facts.fingerprints(handles[absent]))
            numbers[absent] = ghosts * (ghosts < body.number)
        self._run[handles] = body.number
        if len(resident):
            self._set_spare(resident, False)
            body.blocks = _joined(body.blocks, resident)
        owners = history.owners(numbers) if len(resident) or not progress.new else []
        self._take(progress, handles, owners)
        history.classify(progress)
        self._queues.update(body)
        self._forget_oldest()

    def chance(self, handles: Handles) -> float:
        history = self.history
        if not len(handles) or not (run := history.runs.get(int(self._run[handles[-1]]))):
            return 1.0
        return float(history.survival.chance[run.kind, bucket(history.now - run.time)])

    def add(self, handles: Handles, stranded: bool) -> None:
        if not len(handles):
            return
        owners = self.history.owners(self._run[handles])
        if sum(stop - start for _, start, stop in owners) < len(handles):
            self.learn(Use(), handles)  # their use was never told, or is forgotten
            owners = self.history.owners(self._run[handles])
        self._lru.add(handles, stranded)
        self._resident += len(handles)
        self._set_spare(handles, stranded)
        for run, start, stop in () if stranded else owners:
            run.blocks = _joined(run.blocks, handles[start:stop])
            self._queues.update(run)

    def use(self, handles: Handles) -> None:
        self._lru.use(handles)

    def remove(self, handles: Handles) -> None:
        self._lru.remove(handles)
        self._bury(handles)

    def released(self, handles: Handles) -> None:
        self._lru.released(handles)
        if self._held:
            freed = self._held.intersection(unique(self._run[handles]).tolist())
            self._held -= freed
            self._requeue(freed)

    def evict(self, size: int, count: int) -> Handles | None:
        victims = self._lru.evict(size, count, only=self._spare.data) if self._spares else NO_BLOCKS
        if victims is not None and not len(victims):
            if (chosen := self._evict_cheapest(size, count)) is not None:
                return chosen
            victims = self._lru.evict(size, count)
        if victims is not None:
            self._bury(victims)
        return victims

    def _set_spare(self, handles: Handles, spare: bool) -> None:
        """Counts them too. Usually there are none, and then eviction need not look for them."""
        if spare or self._spares:
            self._spares += spare * len(handles) - int(np.count_nonzero(self._spare[handles]))
            self._spare[handles] = spare

    def _with_implied(self, handles: Handles) -> Handles:
        """A use that starts below a block has used that block too, from the engine's own cache."""
        parent = self._facts.parent.item(handles.item(0))
        if parent and (run := self.history.runs.get(self._run.item(parent))):
            for at in (run.blocks == parent).nonzero()[0].tolist():
                before = run.blocks[: at + 1]
                if some(self._run[handles] == run.number):  # or they have no block in common
                    before = before[~np.isin(before, handles)]
                return np.concatenate((before, handles))
        return handles

    def _take(
        self, progress: Progress, handles: Handles, owners: list[tuple[Run, int, int]]
    ) -> None:
        """Moves blocks from their former runs to the use, and settles which of them are shared."""
        history, done = self.history, 0
        history.grow(progress.body, len(handles))
        shared: list[Handles] = []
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
            history.reuse(run, stop - start)
        progress.new += len(handles) - done
        if progress.new:
            shared += [] if progress.continues else progress.taken
            progress.taken = []
        for run in {run for run, _, _ in owners}:
            self._refresh(run)
        if shared and len(moved := self._own(progress.body, np.concatenate(shared))):
            self._share(progress, moved)

    def _share(self, progress: Progress, handles: Handles) -> None:
        shared = progress.shared
        handles = without_repeats(handles)
        self._run[handles] = shared.number
        self._refresh(progress.body)
        self.history.grow(progress.body, -len(handles))
        self.history.grow(shared, len(handles))
        shared.blocks = np.concatenate((shared.blocks, handles[self._lru.has(handles)]))
        self._queues.update(shared)

    def _forget_oldest(self) -> None:
        for _ in range(_MAX_STEPS):
            if not (run := self.history.forget_one(self._resident)):
                return
            if len(run.blocks):
                self._set_spare(run.blocks, True)
                run.blocks = NO_BLOCKS
            self._queues.discard(run)
            self._held.discard(run.number)

    def _evict_cheapest(self, size: int, count: int) -> Handles | None:
        """None if no run has a leaf to give."""
        progress: Progress | None = self._latest.notes if self._latest.storing else None
        own = (progress.body, progress.shared) if progress else ()  # a put spares its own chain
        victims, numbers, spared = [], [], []
        for _ in range(_MAX_STEPS):
            if size <= 0 or count <= 0 or not (run := self._queues.cheapest()):
                break
            if run in own or not len(leaves := self._leaves(run, size, count)):
                self._queues.discard(run)
                spared += [run.number] * (run in own)
                continue
            self._lru.remove(leaves)
            self._run[leaves] = 0
            if leaves.item(-1) == run.blocks.item(-1) and len(leaves) < len(run.blocks):
                run.blocks = run.blocks[: -len(leaves)]
            else:
                self._refresh(run)
            self._requeue_parents(leaves)
            victims.append(leaves)
            numbers.append(run.number)
            size, count = size - int(self._facts.size[leaves].sum()), count - len(leaves)
        self._requeue(spared)
        if not victims:
            return NO_BLOCKS if run else None
        gone = np.concatenate(victims)
        owners = np.array(numbers).repeat(list(map(len, victims)))
        self._ghosts.add(self._facts.fingerprints(gone), owners)
        self._resident -= len(gone)
        return gone

    def _leaves(self, run: Run, size: int, count: int) -> Handles:
        """The run's last free leaf, and as many of the blocks above it as can and need go too."""
        facts, children, blocks = self._facts, self._lru.children, run.blocks
        if children[blocks[-1]] or facts.holds[blocks[-1]]:
            leaves, held = children[blocks] == 0, facts.holds[blocks] != 0
            if not len(free := np.flatnonzero(leaves & ~held)):
                if leaves.any():
                    self._held.add(run.number)
                return NO_BLOCKS
            blocks = blocks[: free[-1] + 1]
        upward = blocks[::-1][: min(count, _MAX_VICTIMS)]
        upward = upward[: facts.size[upward].cumsum().searchsorted(size) + 1]
        above = upward[1:]
        needed = (children[above] - (facts.parent[upward[:-1]] == above)) | facts.holds[above]
        stops = needed.nonzero()[0]
        return upward[stops[0] if len(stops) else None :: -1]

    def _bury(self, handles: Handles) -> None:
        """Turns blocks that the LRU has let go into ghosts."""
        numbers = self._run[handles]
        self._ghosts.add(self._facts.fingerprints(handles), numbers)
        self._run[handles] = 0
        self._resident -= len(handles)
        self._set_spare(handles, False)
        for number in set(numbers.tolist()):
            if run := self.history.runs.get(number):
                self._refresh(run)
        self._requeue_parents(handles)

    def _requeue_parents(self, handles: Handles) -> None:
        numbers = self._run.take(self._facts.parent[handles])
        self._requeue(set(numbers[numbers != 0].tolist()))

    def _refresh(self, run: Run) -> None:
        if len(run.blocks):
            run.blocks = self._own(run, run.blocks)
            self._queues.update(run)

    def _own(self, run: Run, handles: Handles) -> Handles:
        own: Handles = handles[self._run[handles] == run.number]
        return own if len(own) else NO_BLOCKS

    def _requeue(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if run := self.history.runs.get(number):
                self._queues.update(run)


def _joined(first: Handles, second: Handles) -> Handles:
    """A new array, so that a run never keeps a caller's longer one alive."""
    return np.concatenate((first, second)) if len(first) else second.copy()
