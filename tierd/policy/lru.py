"""The LRU policy, which evicts the leaf that was used longest ago."""

import numpy as np

from tierd.core.blocks import ONE, Fingerprints, Handles, Mask, distinct, integers, runs
from tierd.policy.base import Facts, Learned, Marks, Use

_ABSENT, _LISTED, _TRUNK, _HELD = range(4)
_MAX_STEPS = 2048


class Lru:
    """Keeps blocks in a linked list, oldest first.

    Eviction sets aside the blocks that it may not take: a trunk until its last child goes, and a
    held block until its release. They then return to the old end of the list, where they were, so
    no block is scanned twice for one use.
    """

    def __init__(self, facts: Facts, number: int = 0) -> None:
        self._facts = facts
        self._list = len(facts.parent) + 2 * number  # This row and the next are list sentinels.
        self._trunks = self._list + 1
        self._older = facts.column("older", np.int32, spare=2)
        self._newer = facts.column("newer", np.int32, spare=2)
        self._state = facts.column("state", np.uint8)
        self.children = facts.column("children", np.int32, spare=2)
        # One element at a time, a memoryview is three times as fast as an array.
        self._older_of, self._newer_of = self._older.data, self._newer.data
        columns = facts.parent, facts.size, facts.holds, self._state, self.children
        self._views = [each.data for each in columns]
        for sentinel in (self._list, self._trunks):
            self._older[sentinel] = self._newer[sentinel] = sentinel

    def learn(self, use: Use, handles: Handles) -> None:
        """Recency needs only `add` and `use`."""

    def chance(self, handles: Handles) -> float:
        return 1.0

    def has(self, handles: Handles) -> Mask:
        mask: Mask = self._state[handles].astype(bool)
        return mask

    def add(self, handles: Handles, stranded: bool) -> None:
        np.add.at(self.children, self._facts.parent[handles].astype(np.int64), ONE)
        self._insert(handles, oldest=stranded)

    def use(self, handles: Handles) -> None:
        self._unlink(handles)
        self._insert(handles, oldest=False)

    def backdate(self, handles: Handles, after: int) -> None:
        self._unlink(handles)
        self._state[handles] = _ABSENT  # `after` may be one of them.
        self._insert(handles, True, after if self._state[after] == _LISTED else 0)

    def remove(self, handles: Handles) -> None:
        self._unlink(handles)
        self._state[handles] = _ABSENT
        parents = self._facts.parent[handles].astype(np.int64)
        np.subtract.at(self.children, parents, ONE)
        if _TRUNK in (states := self._state[parents]).tobytes():
            trunks = parents[states == _TRUNK]
            leaves = trunks[(self.children[trunks] == 0) & distinct(trunks)]
            self._unlink(leaves)
            self._insert(leaves, oldest=True)

    def remove_leaves(self, blocks: list[int], size: int) -> tuple[int, int]:
        """Removes blocks one by one, until `size` bytes, or until one has a child or a hold.

        Returns how many went, and their size.
        """
        (parent_of, size_of, holds_of, state, children), count, freed = self._views, 0, 0
        older_of, newer_of = self._older_of, self._newer_of
        for block in blocks:
            if freed >= size or children[block] or holds_of[block]:
                break
            before, after = older_of[block], newer_of[block]
            newer_of[before], older_of[after], state[block] = after, before, _ABSENT
            children[parent := parent_of[block]] -= 1
            if state[parent] == _TRUNK and not children[parent]:
                self._revive(parent)
            count, freed = count + 1, freed + size_of[block]
        return count, freed

    def released(self, handles: Handles) -> None:
        states = self._state[handles]
        if _HELD in states.tobytes():
            aside = handles[states == _HELD]
            self._insert(aside[distinct(aside) & (self._facts.holds[aside] == 0)], oldest=True)

    def evict(self, size: int, count: int, only: memoryview | None = None) -> Handles | None:
        """If `only` is given, it stops at the first candidate whose flag there is not set."""
        parent_of, size_of, holds_of, state, children = self._views
        victims: list[int] = []
        steps = _MAX_STEPS
        while steps > 0:
            block = self._newer_of[self._list]
            last_resort = block == self._list
            if last_resort and not (block := self._deep_trunk()):
                if not victims:
                    return None
                break
            if only and (last_resort or not (only[block] or children[block] or holds_of[block])):
                break
            if children[block] and not last_resort:
                steps -= self._set_trunks_aside(block, steps)
                continue
            steps -= 1
            self._cut(block, block)
            if holds_of[block]:
                state[block] = _HELD
                self._older_of[block] = self._newer_of[block] = block
            else:
                state[block] = _ABSENT
                victims.append(block)
                parent = parent_of[block]
                children[parent] -= 1
                if state[parent] == _TRUNK and not children[parent]:
                    self._revive(parent)
                size -= size_of[block]
                if size <= 0 or len(victims) >= count:
                    break
        return integers(victims, len(victims))

    def save(self, whole: bool) -> Learned:
        return {}

    def load(self, learned: Learned) -> None:
        """The order of the calls to `restore` says all that it needs."""

    def marks(self, handles: Handles) -> Marks:
        return np.zeros(len(handles), np.int64)

    def expect(self, prints: Fingerprints, marks: Marks) -> None:
        """It knows only the blocks that are on the tier."""

    def restore(self, handles: Handles, marks: Marks) -> None:
        self.add(handles, stranded=True)

    def _set_trunks_aside(self, oldest: int, most: int) -> int:
        """Moves the list's leading trunks to the other list in one piece. Returns how many."""
        state, children, newer_of = self._state.data, self.children.data, self._newer_of
        block, count = oldest, 0
        while children[block] and count < most:  # A sentinel has no children.
            state[block] = _TRUNK
            newest, block, count = block, newer_of[block], count + 1
        self._cut(oldest, newest)
        self._splice(oldest, newest, self._older_of[self._trunks])
        return count

    def _revive(self, trunk: int) -> None:
        """Returns a trunk that has lost its last child to the old end of the list."""
        self._state.data[trunk] = _LISTED
        self._cut(trunk, trunk)
        self._splice(trunk, trunk, self._list)

    def _deep_trunk(self) -> int:
        """The victim when every leaf is held: the deepest of the newest run of trunks, or 0."""
        parent_of, block = self._facts.parent.data, self._older_of[self._trunks]
        if block == self._trunks:
            return 0
        while (child := self._older_of[block]) != self._trunks and parent_of[child] == block:
            block = child
        return block

    def _insert(self, handles: Handles, oldest: bool, after: int = 0) -> None:
        """Links a chain with its tail older than its head, at an end of the list or `after`."""
        if len(handles):
            self._state[handles] = _LISTED
            if len(handles) > 1:
                heads, tails = handles[:-1], handles[1:]
                self._older[heads] = tails
                self._newer[tails] = heads
            after = after or (self._list if oldest else self._older_of[self._list])
            self._splice(handles.item(-1), handles.item(0), after)

    def _unlink(self, handles: Handles) -> None:
        # A chain that was last used whole is still one run, and leaves in one step.
        if len(handles) == 1:
            self._cut(handles.item(0), handles.item(0))
        elif len(handles):
            for start, stop in runs(self._older[handles[:-1]] == handles[1:]):
                self._cut(handles.item(stop - 1), handles.item(start))

    def _cut(self, oldest: int, newest: int) -> None:
        before, after = self._older_of[oldest], self._newer_of[newest]
        self._newer_of[before], self._older_of[after] = after, before

    def _splice(self, oldest: int, newest: int, before: int) -> None:
        after = self._newer_of[before]
        self._newer_of[before], self._older_of[oldest] = oldest, before
        self._newer_of[newest], self._older_of[after] = after, newest
