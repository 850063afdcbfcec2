"""Messages between two processes, over a pair of pipes.

A message is a header, the sizes of its large arrays, a pickle, and then those arrays. They are written straight from
their memory, and read straight into the memory in which the receiver uses them.
"""

import contextlib
import enum
import pickle
import struct
import threading
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

_HEADER = struct.Struct("<BQQI")
"""The kind of message, the number of its call, the bytes of its pickle, and how many arrays follow that."""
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

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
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
        sizes = struct.pack(f"<{len(arrays)}Q", *(memory.nbytes for memory in arrays))
        with self._sending, contextlib.suppress(OSError, ValueError):
            self._outgoing.writelines([header, sizes, pickled, *arrays])
            self._outgoing.flush()

    def receive(self) -> Envelope:
        """Wait for the next message. Raise EOFError once the other process has closed its end."""
        kind, call_number, pickle_size, array_count = _HEADER.unpack(self._read(_HEADER.size))
        sizes = struct.Struct(f"<{array_count}Q")
        array_sizes = sizes.unpack(self._read(sizes.size))
        pickled = self._read(pickle_size)
        return Envelope(MessageKind(kind), call_number, pickled, [self._read_array(size) for size in array_sizes])

    def stop_sending(self) -> None:
        """Close the outgoing pipe, which the other process sees as the end."""
        with contextlib.suppress(OSError):
            self._outgoing.close()

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _read_array(self, size: int) -> Any:
        array = np.empty(size, np.uint8)
        if self._incoming.readinto(array.data) < size:  # type: ignore[attr-defined]
            raise EOFError
        return array
