"""Messages between two processes, over a pair of pipes.

A message is a header, the places of its large arrays, and a pickle of the rest. A large array is copied once, into
shared memory, where the receiver uses it. Where there is none or no room in it, the array follows in the pipe.
"""

import contextlib
import enum
import pickle
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ultra_infer.base.processes.shared_arena import SharedArena

_HEADER = struct.Struct("<BQQI")
"""The kind of message, the number of its call, the bytes of its pickle, and how many large arrays it has."""
_ARRAY_PLACE = struct.Struct("<QQ")
"""An array's offset in the shared memory, and its bytes."""
_IN_THE_PIPE = 0
_LARGE_ARRAY_BYTES = 2**15


class MessageKind(enum.IntEnum):
    """The parent sends the first two kinds, and the child the others."""

    CALL = enum.auto()
    CANCEL = enum.auto()
    VALUE = enum.auto()
    ERROR = enum.auto()
    EVENT = enum.auto()
    PROGRESS = enum.auto()
    HEARTBEAT = enum.auto()
    LOG = enum.auto()


@dataclass(frozen=True)
class Envelope:
    """A message that is not unpickled yet, so that a failure to do that costs only its own call."""

    kind: MessageKind
    call_number: int
    pickled: bytes
    arrays: list[Any]

    def open(self) -> Any:
        """Return the value that was sent."""
        return pickle.loads(self.pickled, buffers=self.arrays)


@dataclass(frozen=True)
class ProgressReport:
    """A slow step in the child has begun, advanced or ended."""

    label: str
    total: float | None
    amount: float | None
    """The work since the last report. It is None at the step's end."""


class Channel:
    """One process's end. Any thread may send, and one thread receives."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], arena_files: Sequence[int]) -> None:
        """`arena_files` has the arena for incoming arrays and that for outgoing ones, or is empty."""
        self._incoming_arena: SharedArena | None = None
        self._outgoing_arena: SharedArena | None = None
        if arena_files:
            self._incoming_arena, self._outgoing_arena = map(SharedArena, arena_files)
        self._incoming = incoming
        self._outgoing = outgoing
        self._sending = threading.Lock()

    def send(self, kind: MessageKind, call_number: int, value: object = None) -> None:
        """Send a value. If the other process has ended, do nothing: the thread that receives will notice."""
        arrays: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            memory = buffer.raw()
            if memory.nbytes < _LARGE_ARRAY_BYTES:
                return True
            arrays.append(memory)
            return False

        pickled = pickle.dumps(value, protocol=5, buffer_callback=stays_in_pickle)
        header = _HEADER.pack(kind, call_number, len(pickled), len(arrays))
        places, in_the_pipe = [], []
        for memory in arrays:
            offset = self._outgoing_arena.place(memory) if self._outgoing_arena else None
            if offset is None:
                offset = _IN_THE_PIPE
                in_the_pipe.append(memory)
            places.append(_ARRAY_PLACE.pack(offset, memory.nbytes))

        with self._sending, contextlib.suppress(OSError, ValueError):
            self._outgoing.writelines([header, *places, pickled, *in_the_pipe])
            self._outgoing.flush()

    def receive(self) -> Envelope:
        """Wait for the next message. Raise EOFError once the other process has closed its end."""
        kind, call_number, pickle_size, array_count = _HEADER.unpack(self._read(_HEADER.size))
        places = _ARRAY_PLACE.iter_unpack(self._read(array_count * _ARRAY_PLACE.size))
        pickled = self._read(pickle_size)
        return Envelope(MessageKind(kind), call_number, pickled, [self._take_array(*place) for place in places])

    def stop_sending(self) -> None:
        """Close the outgoing pipe, which the other process sees as the end."""
        with contextlib.suppress(OSError):
            self._outgoing.close()

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _take_array(self, offset: int, size: int) -> Any:
        if offset != _IN_THE_PIPE:
            assert self._incoming_arena
            return self._incoming_arena.borrow(offset, size)
        array = np.empty(size, np.uint8)
        if self._incoming.readinto(array.data) < size:  # type: ignore[attr-defined]
            raise EOFError
        return array
