"""A sequence of records in a temporary file, which bounds the memory for a long input."""

import json
import weakref
from array import array
from collections.abc import Iterable, Sequence
from tempfile import TemporaryFile
from typing import overload

from knot.records import Record


class DiskRecordStore(Sequence[Record]):
    """The constructor consumes `records`, so every record is validated before any is used."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q")
        for record in records:
            self._offsets.append(self._file.tell())
            self._file.write(record.to_json().encode() + b"\n")

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        self._file.seek(self._offsets[index])
        return Record.model_validate(json.loads(self._file.readline()))
