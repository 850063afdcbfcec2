"""The KV caches of all sequences of a model, and how a new prompt reuses the start that it shares with one of them.

Each cache is an entry in a slot of the decoder's state. Any entry that is not running may be evicted, since a sequence
keeps its tokens and can be read again. Only the thread that runs the scheduler's turn may use a `PrefixCache`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.checked_state import CheckedState

_SHORTEST_COPY = 16
"""A shorter prefix is computed again, which takes no longer than to copy it."""


@dataclass
class CacheLimits:
    """How much the KV caches of a model may hold. A change takes effect at the scheduler's next turn."""

    kept_entries: int
    """How many finished requests keep their caches."""
    positions: int | None = None
    """How many tokens all caches may hold together. It is None until the decoder is loaded."""


@dataclass(eq=False)
class CacheOwner:
    """A sequence's claim on an entry."""

    is_shared: bool
    """Whether the sequence takes prefixes from others and gives its own. If so, its entry is kept after it has left."""
    has_left: bool = False
    constants: Mapping[str, Array] = field(default_factory=dict)
    """What an encoder has made of the sequence's source. Such a sequence is never shared."""

    def leave(self) -> None:
        """Give up the claim. This takes no lock, so any thread may call it, and so may the garbage collector."""
        self.has_left = True


@dataclass(eq=False)
class PrefixEntry:
    """A slot, and the tokens whose keys and values it holds. The slot may also hold a rejected draft after those."""

    slot: int
    owner: CacheOwner
    prompt_length: int
    """The length of the prompt that the entry was last used for."""
    tokens: list[int] = field(default_factory=list)


class PrefixCache:
    """Gives each sequence a slot, with as much of its start as any other slot has. The least recently used go first."""

    def __init__(self, state: CheckedState, slots: int, limits: CacheLimits) -> None:
        self._state = state
        self._slots = slots
        self._limits = limits
        self._entries: dict[CacheOwner, PrefixEntry] = {}
        """The entries by their owners, the least recently used first."""

    def entry_of(self, owner: CacheOwner) -> PrefixEntry | None:
        """Return a sequence's entry, or None if it has had none yet, or lost it."""
        return self._entries.get(owner)

    def fits(self, positions: int) -> bool:
        """Return whether this many positions would fit if nothing else were cached."""
        return self._limits.positions is None or positions <= self._limits.positions

    def reusable_length(self, owner: CacheOwner, tokens: Sequence[int]) -> int:
        """Return how many of these tokens `attach` would find cached."""
        own_entry = self.entry_of(owner)
        if own_entry is not None:
            return common_prefix_length(own_entry.tokens, tokens)
        _, length = self._best_source(owner, tokens)
        return length

    def attach(self, owner: CacheOwner, tokens: Sequence[int], running: Collection[CacheOwner]) -> PrefixEntry:
        """Return a sequence's entry, which holds the longest start of `tokens` that could be found.

        The entries of those that are `running` are not evicted for it.
        """
        entry = self.entry_of(owner)
        if entry is None:
            entry = self._new_entry(owner, tokens, running)
        entry.prompt_length = len(tokens)
        self.truncate(entry, common_prefix_length(entry.tokens, tokens))
        return entry

    def truncate(self, entry: PrefixEntry, length: int) -> None:
        """Make the entry and its slot hold the same tokens, and at most `length` of them."""
        del entry.tokens[length:]
        if self._state.length(entry.slot) > len(entry.tokens):
            self._state.truncate(entry.slot, len(entry.tokens))

    def make_room(self, running: Collection[CacheOwner], positions: int) -> None:
        """Evict other entries until the running sequences can have `positions` in all, and mark those as just used."""
        for owner in running:
            if owner in self._entries:
                self._entries[owner] = self._entries.pop(owner)
        self._evict_until_it_fits(running, positions)

    def evict_all_but(self, running: Collection[CacheOwner]) -> bool:
        """Evict every other entry, and return whether there was any."""
        others = self._in_order_of_eviction(running)
        for entry in others:
            self._evict(entry)
        return bool(others)

    def drop_unwanted(self) -> None:
        """Of the entries whose owners have left, keep only the most recently used ones that can be shared."""
        kept = 0
        for entry in reversed(list(self._entries.values())):
            if not entry.owner.has_left:
                continue
            if entry.owner.is_shared and entry.tokens and kept < self._limits.kept_entries:
                kept += 1
            else:
                self._evict(entry)

    def _new_entry(self, owner: CacheOwner, tokens: Sequence[int], running: Collection[CacheOwner]) -> PrefixEntry:
        """Take over the entry that has the most of these tokens, or copy from it, or start with an empty slot."""
        source, length = self._best_source(owner, tokens)
        if source is not None and self._should_take_over(source, length, len(tokens)):
            del self._entries[source.owner]
            source.owner = owner
            self._entries[owner] = source
            return source

        spared = [*running] if source is None else [*running, source.owner]
        entry = PrefixEntry(self._empty_slot(spared), owner, len(tokens))
        if source is not None:
            held = sum(len(other.tokens) for other in self._entries.values() if other.owner in spared)
            self._evict_until_it_fits(spared, held + length)
            self._state.copy(source.slot, entry.slot, length)
            entry.tokens = source.tokens[:length]
        if owner.constants:
            self._state.set_constants(entry.slot, owner.constants)
        self._entries[owner] = entry
        return entry

    def _best_source(self, owner: CacheOwner, tokens: Sequence[int]) -> tuple[PrefixEntry | None, int]:
        """Return the entry from which the longest start of `tokens` can be had, and that length."""
        best_source = None
        best_length = 0
        if not owner.is_shared:
            return best_source, best_length
        for entry in self._entries.values():
            if not entry.owner.is_shared:
                continue
            length = common_prefix_length(entry.tokens, tokens)
            if self._should_take_over(entry, length, len(tokens)):
                is_better = length >= best_length  # At the same length, it saves a copy.
            else:
                is_better = length > best_length and length >= _SHORTEST_COPY and self._state.can_copy
            if is_better:
                best_source = entry
                best_length = length
        return best_source, best_length

    def _should_take_over(self, entry: PrefixEntry, common_length: int, new_length: int) -> bool:
        """Return whether a prompt should have the entry itself, whose tokens after the common start are then lost."""
        if not entry.owner.has_left or common_length == 0:
            return False
        is_next_turn = common_length >= entry.prompt_length
        if is_next_turn:
            return True
        if not self._state.can_copy:
            return 2 * common_length >= len(entry.tokens)
        return not self.fits(len(entry.tokens) + new_length)

    def _empty_slot(self, spared: Collection[CacheOwner]) -> int:
        """Return a slot that no entry has. If there is none, an entry is evicted."""
        if len(self._entries) == self._slots:
            self._evict(self._in_order_of_eviction(spared)[0])
        taken = {entry.slot for entry in self._entries.values()}
        slot = next(slot for slot in range(self._slots) if slot not in taken)
        self._state.truncate(slot, 0)  # An interrupt may have left something in it.
        return slot

    def _evict_until_it_fits(self, spared: Collection[CacheOwner], positions: int) -> None:
        """Evict until the other entries leave room for `positions`, which includes what the spared ones hold."""
        others = self._in_order_of_eviction(spared)
        while others and not self.fits(positions + sum(len(entry.tokens) for entry in others)):
            self._evict(others.pop(0))

    def _in_order_of_eviction(self, spared: Collection[CacheOwner]) -> list[PrefixEntry]:
        """Return the other entries, the least recently used first. Those whose owners will be back come last."""
        others = [entry for owner, entry in self._entries.items() if owner not in spared]
        return sorted(others, key=lambda entry: not entry.owner.has_left)

    def _evict(self, entry: PrefixEntry) -> None:
        del self._entries[entry.owner]
        self._state.truncate(entry.slot, 0)
        if entry.owner.constants:
            self._state.set_constants(entry.slot, {})


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return for how many tokens, from the first, two lists are the same. Bisecting lets whole slices be compared."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
