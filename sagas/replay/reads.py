"""Records the database reads of a body, and answers a replay from the record."""

import json
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple

from django import db

from sagas import compat
from sagas.call_sites import get_call_site
from sagas.errors import CodeMismatch, Unrecordable
from sagas.replay.identity import compute_digest, describe_value
from sagas.replay.segments import EntryKind, SegmentKey, SegmentLog
from sagas.serialization.codec import dump_json
from sagas.serialization.raw_rows import RawRows, decode_rows, encode_rows
from sagas.serialization.renames import Naming, get_all_table_names, get_former_namings

_RAW_READ = re.compile(
    r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(?:SELECT|WITH|VALUES|TABLE|SHOW)\b", re.IGNORECASE | re.DOTALL
)
_RAW_TABLE = re.compile(r"""\bFROM\s+["`]?(\w+)""", re.IGNORECASE)
_NAME = re.compile(f"{compat.OrmRead.NAME_DELIMITER}(.*?){compat.OrmRead.NAME_DELIMITER}")
# Code that executes once per process, or whose results other runs share.
_UNRECORDED_QUALNAMES = ("Signal.", "ContentTypeManager.", "SiteManager.", "<module>")
_unrecorded_codes: dict[CodeType, bool] = {}


class ReadEntry(NamedTuple):
    table: str
    call_site: str
    source_digest: str
    columns: list[str]
    # The name and the message of the database error that the read raised, if it did.
    error: list[str]
    chunks: list[str]

    @classmethod
    def parse(cls, payload: str) -> ReadEntry:
        header, *chunks = payload.split("\t")
        table, call_site, source_digest, columns, error = json.loads(header)
        return cls(table, call_site, source_digest, columns, error, chunks)

    def format(self) -> str:
        return "\t".join([dump_json(self[:-1]), *self.chunks])

    def get_rows(self) -> list[tuple[Any, ...]]:
        if self.error:
            raise getattr(db, self.error[0], db.DatabaseError)(self.error[1])
        return [row for chunk in self.chunks for row in decode_rows(chunk)]


class ReadRecorder:
    def __init__(self, log: SegmentLog) -> None:
        self._log = log
        self.is_reading = False  # true while a read executes, so that its statement is not recorded again
        # For each replayed segment, the tables of the reads that matched no entry, with their call sites.
        self._new_reads: dict[SegmentKey, dict[str, str]] = defaultdict(dict)
        self.is_replayed = False  # whether the last read was answered from the record

    def read_orm(self, context: ReadContext, read: compat.OrmRead, execute: Callable[[], object]) -> object:
        key = f"{read.alias} {read.get_key()}"

        def get_former_key(naming: Naming) -> str:
            return f"{read.alias} {read.get_key(partial(_rename, naming=naming))}"

        if (rows := self._find(context, key, read.table, partial(_select_columns, read), get_former_key)) is not None:
            return read.build_result([rows])
        entry = ReadEntry(read.table, get_call_site(), context.source_digest, [], [], [])
        chunks = self._record(context, key, entry, lambda: read.iter_chunks(execute()), read.get_columns)
        return read.build_result(chunks)

    def read_raw(
        self, context: ReadContext, sql: str, params: object, cursor: Any, execute: Callable[[], object]
    ) -> object:
        if not _RAW_READ.match(sql):
            return execute()
        key = f"{cursor.db.alias} {' '.join(sql.split())} {describe_value(params)}"
        table = match[1].lower() if (match := _RAW_TABLE.search(sql)) else ""
        driver_cursor = cursor.cursor.driver_cursor if isinstance(cursor.cursor, _BufferedCursor) else cursor.cursor
        entry = self._find(context, key, table, lambda entry, naming: entry)
        if entry is None:
            entry = ReadEntry(table, get_call_site(), context.source_digest, [], [], [])

            def fetch_rows() -> Iterator[RawRows]:
                execute()
                return iter([cursor.fetchall() if driver_cursor.description else []])

            chunks = self._record(
                context, key, entry, fetch_rows, lambda: [each[0] for each in driver_cursor.description or ()]
            )
            rows = [row for chunk in chunks for row in chunk]
        else:
            rows = list(entry.get_rows())
        buffer = _BufferedCursor(cursor, driver_cursor, entry.columns, rows)
        compat.replace_cursor(cursor, buffer)
        return buffer

    def verify(self) -> None:
        """Raise if a segment has both a new read and an unmatched entry on one table: the read was changed."""
        new_reads, self._new_reads = self._new_reads, defaultdict(dict)
        for segment_key, by_table in new_reads.items():
            call_sites = {name: site for table, site in by_table.items() for name in get_all_table_names(table)}
            for entry in self._iter_unmatched(segment_key):
                if entry.table in call_sites:
                    error = CodeMismatch(
                        f"The read of {entry.table or 'the database'} at {call_sites[entry.table]} differs from "
                        f"the one that this run recorded at {entry.call_site}, whose result cannot be used.",
                        'Keep the old read for parked runs, and guard the new one with patched("name"). Or call '
                        "retry(run, reread=True), which reads current data if no recorded call would change.",
                        code="read_changed",
                        subject=entry.table,
                    )
                    error.location = call_sites[entry.table]
                    raise error

    def _iter_unmatched(self, segment_key: SegmentKey) -> Iterator[ReadEntry]:
        for payloads in self._log.get_entries(segment_key, EntryKind.READ).values():
            yield from map(ReadEntry.parse, payloads)

    def _find[T](
        self,
        context: ReadContext,
        key: str,
        table: str,
        use: Callable[[ReadEntry, Naming], T | None],
        get_former_key: Callable[[Naming], str] | None = None,
    ) -> T | None:
        """Consume the first entry for ``key`` of which ``use`` returns something."""
        self.is_replayed = False
        segment_key, log = context.segment_key, self._log
        if not any(log.get_entries(segment_key, EntryKind.READ).values()):
            return None
        for candidates, naming in self._iter_candidates(context, key, get_former_key):
            for index in range(len(candidates)):
                self.is_replayed, payload = True, candidates[index]
                del candidates[index]  # first, because a recorded error is raised
                if (result := use(ReadEntry.parse(payload), naming)) is not None:
                    return result
                candidates.insert(index, payload)
        self.is_replayed = False
        self._new_reads[segment_key].setdefault(table, get_call_site())
        return None

    def _iter_candidates(
        self, context: ReadContext, key: str, get_former_key: Callable[[Naming], str] | None
    ) -> Iterator[tuple[deque[str], Naming]]:
        entries, digest = self._log.get_entries(context.segment_key, EntryKind.READ), compute_digest(key)
        yield entries.get(digest, deque()), str
        if get_former_key is not None:
            for naming in get_former_namings():
                yield entries.get(compute_digest(get_former_key(naming)), deque()), naming
        # With unchanged code, this is a loop over a set, whose order varies by process.
        for (task_id, _), segment in self._log.segments.items():
            payloads = segment.get_entries(EntryKind.READ).get(digest) if task_id == context.segment_key[0] else None
            if payloads and ReadEntry.parse(payloads[0]).source_digest == context.source_digest:
                yield payloads, str

    def _record(
        self,
        context: ReadContext,
        key: str,
        entry: ReadEntry,
        execute: Callable[[], Iterator[RawRows]],
        get_columns: Callable[[], list[str]],
    ) -> Iterable[RawRows]:
        log, chunks = self._log, []
        self.is_reading = True
        try:
            remaining, byte_count = execute(), 0
            entry.columns.extend(get_columns())
            for chunk in remaining if context.is_recording else ():
                chunks.append(chunk)
                entry.chunks.append(encode_rows(chunk))
                if (byte_count := byte_count + len(entry.chunks[-1])) > log.remaining_bytes:
                    break  # iterator() must still stream the rest
        except Unrecordable as error:
            log.error = log.error or error.add_context(f"The read at {entry.call_site} cannot be recorded.")
        except db.Error as error:
            entry.error.extend((type(error).__name__, str(error)))
            raise
        finally:
            self.is_reading = False
            if context.is_recording and (entry.columns or entry.error):
                log.append(context.segment_key, EntryKind.READ, compute_digest(key), entry.format())
        return chain(chunks, remaining)


class ReadContext(NamedTuple):
    segment_key: SegmentKey
    is_recording: bool
    source_digest: str


def is_recorded_call(outermost: FrameType | None) -> bool:
    """Return false inside a signal receiver or a cache that outlives the replay."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code = frame.f_code
        if (is_unrecorded := _unrecorded_codes.get(code)) is None:
            is_cached = hasattr(type(frame.f_globals.get(code.co_qualname)), "cache_info")
            is_feature = frame.f_globals.get("__name__", "").endswith(".features")  # of the database backend
            is_unrecorded = _unrecorded_codes[code] = (
                is_cached or is_feature or code.co_qualname.startswith(_UNRECORDED_QUALNAMES)
            )
        if is_unrecorded:
            return False
        frame = frame.f_back
    return True


def _rename(text: str, naming: Naming) -> str:
    delimiter = compat.OrmRead.NAME_DELIMITER
    return text if naming is str else _NAME.sub(lambda match: f"{delimiter}{naming(match[1])}{delimiter}", text)


def _select_columns(read: compat.OrmRead, entry: ReadEntry, naming: Naming) -> RawRows | None:
    """Return the entry's rows with the columns that ``read`` selects now, or ``None`` if that is impossible."""
    columns = read.get_columns()
    if entry.error or columns == entry.columns:
        return entry.get_rows()
    # A selected column may have been renamed even if no column of the key was.
    renamed = ([_rename(column, each) for column in columns] for each in (naming, *get_former_namings()))
    best_naming = max(
        zip(renamed, (naming, *get_former_namings()), strict=True),
        key=lambda pair: len(set(pair[0]) & set(entry.columns)),
    )[1]
    names = [_rename(column, best_naming) for column in columns]
    missing = [index for index, name in enumerate(names) if name not in entry.columns]
    if missing and read.defer_columns(missing):
        names, missing = [_rename(column, best_naming) for column in read.get_columns()], []
    try:
        defaults = {index: read.get_default(index) for index in missing}
    except LookupError:
        return None
    indexes = [entry.columns.index(name) if name in entry.columns else None for name in names]
    return [
        tuple(defaults[at] if index is None else row[index] for at, index in enumerate(indexes))
        for row in entry.get_rows()
    ]


class _Column(NamedTuple):
    name: str
    type_code: None = None
    display_size: None = None
    internal_size: None = None
    precision: None = None
    scale: None = None
    null_ok: None = None


class _BufferedCursor:
    """Stands in for the driver's cursor until the next statement."""

    def __init__(self, wrapper: object, driver_cursor: Any, columns: Sequence[str], rows: Sequence[object]) -> None:
        self.driver_cursor = driver_cursor
        self.description = [_Column(name) for name in columns]
        self.rowcount = len(rows)
        self._wrapper = wrapper
        self._rows = deque(rows)

    def __getattr__(self, name: str) -> object:
        if name in ("execute", "executemany", "callproc"):
            compat.replace_cursor(self._wrapper, self.driver_cursor)
        return getattr(self.driver_cursor, name)

    def __iter__(self) -> Iterator[object]:
        return iter(self.fetchone, None)

    def fetchone(self) -> object:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int = 1) -> list[object]:
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[object]:
        return self.fetchmany(len(self._rows))
