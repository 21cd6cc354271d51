"""The paged KV cache's bookkeeping: reference-counted blocks and a prefix cache for each tenant."""

import hashlib
import operator
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import takewhile

from sluiceway.scheduler.sequence import UNKNOWN_TOKEN, Sequence, StepPlan

FEWEST_COPIED_TOKENS = 2  # one is computed about as quickly as a block is copied


class BlockPool:
    """A full block is published under a hash of its tenant and every token up to its end. It keeps that name after
    its last holder lets go, until its space is needed. Only published blocks are shared, and none is written again.

    Given `copy_block(source, target)`, a sequence that parts ways inside a published block starts from a copy of it.
    """

    def __init__(self, blocks: int, block_tokens: int, copy_block: Callable[[int, int], None] | None = None) -> None:
        self.size = blocks
        self.block_tokens = block_tokens
        self.holders = [0] * blocks
        # A stack, so that memory already touched is used again before new pages are.
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but not held, the longest unused first
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self.copy_block = copy_block
        # For the name of the block before and a first token: a published block that goes on so, and its tokens.
        self._block_opening: dict[tuple[bytes, int], tuple[int, list[int]]] = {}
        self._opening_of: dict[int, tuple[bytes, int]] = {}
        self._unwritten: set[int] = set()  # published for the step that is being planned

    @property
    def free_blocks(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def held_tokens(self) -> int:
        return (self.size - self.free_blocks) * self.block_tokens

    def begin_step(self) -> None:
        self._unwritten.clear()

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def cached_blocks(self, sequence: Sequence) -> list[int]:
        """Published blocks that continue the sequence from its last full block."""
        found = []
        for index in range(sequence.computed_tokens // self.block_tokens, _reusable(sequence) // self.block_tokens):
            block = self._block_named.get(self._hash(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def uncached_tokens(self, sequence: Sequence) -> int:
        cached = self.cached_blocks(sequence)
        full_blocks = sequence.computed_tokens // self.block_tokens + len(cached)
        return len(sequence.token_ids) - max(sequence.computed_tokens, full_blocks * self.block_tokens)

    def adopt_cached_blocks(self, sequence: Sequence) -> None:
        if not (cached := self.cached_blocks(sequence)):
            return
        self._release_from(sequence, sequence.computed_tokens // self.block_tokens)
        for block in cached:
            self._idle.pop(block, None)
            self.holders[block] += 1
        sequence.blocks += cached
        sequence.computed_tokens = len(sequence.blocks) * self.block_tokens

    def adopt_part_of_a_block(self, sequence: Sequence) -> None:
        """A copy is made at once, so it cannot be of a block that the coming step has yet to write."""
        start = sequence.computed_tokens
        if not self.copy_block or start % self.block_tokens:
            return
        opening = self._name_before(sequence, start // self.block_tokens), sequence.token_ids[start]
        source, theirs = self._block_opening.get(opening, (0, []))
        ours = sequence.token_ids[start : min(start + self.block_tokens, _reusable(sequence))]
        common = sum(takewhile(bool, map(operator.eq, ours, theirs)))
        if common >= FEWEST_COPIED_TOKENS and source not in self._unwritten:
            self.reserve(sequence, start + common)
            self.copy_block(source, sequence.blocks[start // self.block_tokens])
            sequence.computed_tokens += common

    def grow(self, sequence: Sequence, stop: int) -> None:
        """Makes room for tokens up to `stop`, and publishes the blocks that they fill.

        Publishing comes before the step runs. That is safe because each layer writes all its keys before it reads
        any, and it lets siblings in one step compute their common prefix once. A block that ends in an unknown
        token has no name yet, and is published a step later.
        """
        size = self.block_tokens
        self.reserve(sequence, stop)
        known = stop - (sequence.token_ids[stop - 1] == UNKNOWN_TOKEN)
        for index in range(((sequence.computed_tokens or 1) - 1) // size, known // size):
            self.publish(sequence, index)

    def reserve(self, sequence: Sequence, stop: int) -> None:
        while len(sequence.blocks) * self.block_tokens < stop:
            sequence.blocks.append(self._take_free_block())

    def publish(self, sequence: Sequence, index: int) -> None:
        name, block = self._hash(sequence, index), sequence.blocks[index]
        if name in self._block_named:
            return
        self._block_named[name], self._name_of[block] = block, name
        if self.copy_block:
            tokens = sequence.token_ids[index * self.block_tokens : (index + 1) * self.block_tokens]
            if (opening := (self._name_before(sequence, index), tokens[0])) not in self._block_opening:
                self._block_opening[opening], self._opening_of[block] = (block, tokens), opening
                self._unwritten.add(block)

    def trim(self, sequence: Sequence) -> None:
        self._release_from(sequence, self.blocks_for(sequence.computed_tokens))

    def retract(self, plan: StepPlan, running: Iterable[Sequence]) -> None:
        """Undoes `grow` for a step that did not finish, also for the siblings that took its blocks on trust."""
        size = self.block_tokens
        unwritten = {block for span in plan for block in span.sequence.blocks[span.start // size : span.stop // size]}
        for block in unwritten & self._name_of.keys():
            self._unpublish(block)
        for sequence in running:
            full = sequence.blocks[: sequence.computed_tokens // size]
            if not unwritten.isdisjoint(full):
                sequence.computed_tokens = size * next(at for at, block in enumerate(full) if block in unwritten)
            self.trim(sequence)

    def release(self, sequence: Sequence) -> None:
        self._release_from(sequence, 0)
        sequence.computed_tokens = 0

    def _release_from(self, sequence: Sequence, first: int) -> None:
        # The tail goes first and so is evicted first: a block is of no use without those before it.
        while len(sequence.blocks) > first:
            block = sequence.blocks.pop()
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._name_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _take_free_block(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._unpublish(block)
        self.holders[block] = 1
        return block

    def _unpublish(self, block: int) -> None:
        del self._block_named[self._name_of.pop(block)]
        if opening := self._opening_of.pop(block, None):
            del self._block_opening[opening]

    def _name_before(self, sequence: Sequence, index: int) -> bytes:
        return self._hash(sequence, index - 1) if index else _root_name(sequence)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            before = hashes[-1] if hashes else _root_name(sequence)
            start = len(hashes) * self.block_tokens
            tokens = array("q", sequence.token_ids[start : start + self.block_tokens])
            hashes.append(hashlib.blake2s(before + tokens.tobytes()).digest())
        return hashes[index]


def _root_name(sequence: Sequence) -> bytes:
    return hashlib.blake2s(sequence.lane.tenant.encode(), person=b"tenant").digest()


def _reusable(sequence: Sequence) -> int:
    """The tokens that may come from the cache: not the last, whose logits are needed, nor any yet to score the next."""
    return (sequence.scored_tokens or len(sequence.token_ids)) - 1
