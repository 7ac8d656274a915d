"""Brings the file manifest up to date: stores or quarantines each new file, and selects the training rows.

The source's files are only read, never moved or modified.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from factorflow.errors import InvalidInputError
from factorflow.pipelines.retrain import live_events
from factorflow.pipelines.retrain.event_checks import MIN_COUNT, REFERENCE_DAYS
from factorflow.pipelines.retrain.live_events import LiveEventSource, is_live_file
from factorflow.pipelines.retrain.overlap import OverlapIndex, can_overlap
from factorflow.pipelines.retrain.screening import Screening, find_future_error, get_max_time
from factorflow.pipelines.retrain.selection import (
    Copy,
    Deduplication,
    compute_retention_cutoff,
    remove_expired_rows,
)
from factorflow.pipelines.retrain.stored_rows import (
    compute_expired_mask,
    get_time_range,
    iterate_rows,
    read_times,
)
from factorflow.pipelines.retrain.validation import (
    FileValidator,
    RatingCounts,
    is_scale_corrected,
    read_rating_counts,
)
from factorflow.readers.settings import ReadSettings
from factorflow.readers.sources import FileSource, InputSource, build_empty_source_error, resolve_sources
from factorflow.workspace.documents import CopyIndex, FileManifest, ManifestEntry, StoredFile, TimeRange
from factorflow.workspace.run_directory import RunDirectory, list_referenced_file_keys
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.snapshots import compute_file_key, has_same_rows, store_file, store_selection

UNOPENABLE_KEY = "unopenable"
"""Recorded in place of a file's key, which a change of permissions does not alter, so each run retries it."""
MAX_NOTE_COUNT = 3
log = logging.getLogger(__name__)


class SourceState(NamedTuple):
    """The result of a `ManifestUpdate`."""

    training_files: list[StoredFile]
    """Not empty, and no two have the same event."""
    copies: list[Copy]
    retention_cutoff: int | None
    reread_names: set[str]
    """The files whose changes the operator has caused, by approving them or with new reading settings."""
    notes: list[str]
    event_watermark: int | None


@dataclass(frozen=True)
class _Candidate:
    """A file whose new content has been stored, and has yet to be checked."""

    source: InputSource
    seen_key: str
    file: StoredFile
    previous: StoredFile | None


class ManifestUpdate:
    """One update for `run`, whose unredacted settings are `settings`. The caller holds the lock `files`."""

    def __init__(
        self,
        run: RunDirectory,
        settings: TrainSettings,
        champion_run: RunDirectory | None,
        retention_days: int | None,
    ) -> None:
        self.run, self.recommender, self.settings = run, run.recommender, settings
        self.champion_run, self.retention_days = champion_run, retention_days
        self.validator = FileValidator(champion_run) if champion_run else None
        # The champion's files need no validation, even if no retrain has listed them.
        self.champion_files = champion_run.list_stored_files() if champion_run else []
        self.champion_keys = {file.key for file in self.champion_files}
        self.champion_settings = _get_read_settings(champion_run or run)
        query_digest = champion_run.get_query_digest("source") if champion_run else None
        self.old_manifest = self.recommender.read_file_manifest()
        self.old_entries = {
            file.name: ManifestEntry(file.key, file.key, query_digest=query_digest)
            for file in self.champion_files
        } | self.old_manifest
        self.entries: FileManifest = {}
        self.indexes = {
            entry.active_key: entry.index
            for entry in self.old_manifest.values()
            if entry.active_key and entry.index
        }
        self.time_ranges = {key: index.time_range for key, index in self.indexes.items()}
        self.files: dict[str, StoredFile] = {}
        self.temporary_keys: set[str] = set()
        """The copies that this update stored or replaced. Those that nothing uses are deleted at its end."""
        self.new_names: set[str] = set()
        self.reread_names: set[str] = set()
        self.notes: list[str] = []

    def apply(self) -> SourceState:
        """Stores the manifest, and the files that this run quarantined. Raises if there is no usable row."""
        sources = resolve_sources(self.settings.source)
        self._ingest_sources(sources)
        self._ingest_sources(live_sources := self._list_live_sources())
        copies = self._index_copies([*sources, *live_sources])
        cutoff = compute_retention_cutoff(list(copies.values()), self.retention_days)
        for name, copy in copies.items():
            copies[name] = remove_expired_rows(copy, self.recommender, cutoff, self.retention_days)
            if copies[name] is not copy:
                self.temporary_keys.add(copy.file.key)
        manifest = self._write_manifest([*sources, *live_sources], copies)
        training_files = self._select_training_files(copies)
        if self.temporary_keys:
            used_keys = list_referenced_file_keys(self.recommender) | {file.key for file in training_files}
            for key in self.temporary_keys - used_keys:
                self.recommender.get_file_directory(key).discard()
        if cutoff is not None:
            live_events.delete_expired_events(self.run.name, cutoff)
        self._report_quarantined_files(manifest, has_usable_files=bool(training_files))
        if len(self.notes) > MAX_NOTE_COUNT:
            self.notes[MAX_NOTE_COUNT:] = [f"The log has {len(self.notes) - MAX_NOTE_COUNT:,} more notes."]
        watermark = live_events.get_watermark(manifest)
        return SourceState(
            training_files, [*copies.values()], cutoff, self.reread_names, self.notes, watermark
        )

    def _list_live_sources(self) -> list[LiveEventSource]:
        ranges = live_events.list_sequence_ranges(self.run.name, self.old_entries)
        if not ranges:
            return []
        # With retention, the source's files may all have expired.
        files = self._list_active_files(self.entries) or self._list_active_files(self.old_entries)
        if not files:
            return []
        has_ratings = next(
            iterate_rows(min(files, key=lambda file: file.row_count), self.recommender)
        ).has_ratings
        return [LiveEventSource(self.run.name, after, until, has_ratings) for after, until in ranges]

    # Reading

    def _ingest_sources(self, sources: Sequence[InputSource]) -> None:
        """Gives each of `sources` its entry, unless it is new and still being written."""
        candidates = [candidate for source in sources if (candidate := self._read_source(source))]
        if self.validator and self._is_scale_corrected(sources, candidates):
            self.validator = None
            for source in sources:
                if (entry := self.entries.get(source.name)) and entry.is_quarantined and entry.is_readable:
                    candidates += filter(None, [self._read_source(source, is_retry=True)])
        if candidates:
            self._screen_candidates(candidates)

    def _read_source(self, source: InputSource, *, is_retry: bool = False) -> _Candidate | None:
        """Records the entry of `source`. New content is returned to be checked, and the old entry stays."""
        key, old = compute_file_key(source, self.settings), self.old_entries.get(source.name)
        is_reader_upgrade = bool(old and old.last_seen_key == compute_file_key(source, self.settings, 1))
        if old:
            if is_reader_upgrade and old.is_readable:  # the earlier reader's verdict stands
                self.old_entries[source.name] = old = replace(old, last_seen_key=key)
            self.entries[source.name] = old
            is_trained_on = old.is_quarantined and key in self.champion_keys  # through `train` and `promote`
            is_due = is_retry or is_trained_on or old.is_approved or self._needs_expired_rows(source, old)
            if old.last_seen_key == key and not is_due and (old.quarantine_reason or not is_reader_upgrade):
                return None
        if key in self.champion_keys:
            self.entries[source.name] = ManifestEntry(key, key)
            return None
        previous = self._get_file(old.active_key) if old and old.active_key else None
        may_keep_copy = is_reader_upgrade and bool(old and not old.quarantine_reason)
        if (file := self._store_source(source, key, may_keep_copy=may_keep_copy)) is None:
            return None
        if previous and has_same_rows(file, previous, self.recommender):
            self.entries[source.name] = ManifestEntry(key, previous.key)
            return None
        # The key of a source without a fingerprint is random, so its content identifies it.
        candidate = _Candidate(source, key if source.fingerprint else file.digest, file, previous)
        if old and old.is_approved and old.last_seen_key == candidate.seen_key:
            self.reread_names.add(source.name)
            self.entries[source.name] = ManifestEntry(candidate.seen_key, file.key)
        elif previous and previous.row_count and not file.row_count:
            reason = f"The file is empty, but its previous copy had {previous.row_count:,} rows."
            self._quarantine_file(source, candidate.seen_key, reason)
        elif old and self._is_unchanged(source, key, old):
            self.reread_names.add(source.name)
            self._accept_candidate(candidate)
        else:
            return candidate
        return None

    def _needs_expired_rows(self, source: InputSource, old: ManifestEntry) -> bool:
        """Returns whether the retention window has grown since rows expired that `source` still has."""
        if (
            old.quarantine_reason
            or not old.index
            or not old.index.retention_days
            or is_live_file(source.name)
        ):
            return False
        return self.retention_days is None or self.retention_days > old.index.retention_days

    def _is_unchanged(self, source: InputSource, key: str, old: ManifestEntry) -> bool:
        """Returns whether `old` accepted `source` as it is now, with whatever reader and settings."""
        if old.quarantine_reason or not source.fingerprint:
            return False
        keys = (
            compute_file_key(source, self.champion_settings),
            compute_file_key(source, self.champion_settings, 1),
        )
        return old.source_fingerprint == source.fingerprint or old.last_seen_key in (key, *keys)

    def _store_source(self, source: InputSource, key: str, *, may_keep_copy: bool) -> StoredFile | None:
        """Returns None if `source` is being written, or is unreadable. That quarantines it, unless
        `may_keep_copy`."""
        if self.recommender.get_file_directory(key).exists():
            self._get_file(key)  # a damaged copy must fail the run, not quarantine the source file
        try:
            file = store_file(source, self.recommender, self.settings)
        except InvalidInputError as error:
            reason = str(error)
        except PermissionError, FileNotFoundError:
            if not _is_being_written(source) and not _is_permission_denied(source):
                raise  # the error came from the store
            key, reason = UNOPENABLE_KEY, "The file cannot be opened: permission denied."
        else:
            self.temporary_keys.add(file.key)
            if not _is_being_written(source):
                return file
            reason = ""
        if _is_being_written(source) or not reason:
            log.info("%s is still being written, and is deferred to the next run.", source.name)
        elif may_keep_copy:
            reason = self.recommender.read_suppression_list().redact(reason)
            log.warning(
                "The stored copy of %s stays in use, since it no longer reads. %s", source.name, reason
            )
        else:
            self._quarantine_file(source, key, reason, is_readable=False)
        return None

    # Checking

    def _is_scale_corrected(self, sources: Sequence[InputSource], candidates: Sequence[_Candidate]) -> bool:
        """Returns whether the champion's scale came from wrong files that have been replaced or removed."""
        retained_names = {source.name for source in sources} - {each.source.name for each in candidates}
        files = [file for file in self.champion_files if not is_live_file(file.name)]
        replaced = [file for file in files if file.name not in retained_names]
        if not replaced or not sources or is_live_file(sources[0].name):
            return False

        def read_counts(files: Iterable[StoredFile]) -> dict[str, RatingCounts]:
            return {file.key: read_rating_counts(file, self.recommender) for file in files}

        retained = [file for file in files if file.name in retained_names][-REFERENCE_DAYS:]
        return any((replaced_counts := read_counts(replaced)).values()) and is_scale_corrected(
            replaced_counts, read_counts(retained), read_counts(each.file for each in candidates)
        )

    def _screen_candidates(self, candidates: Sequence[_Candidate]) -> None:
        is_live = is_live_file(candidates[0].source.name)
        # A file that has just left the source still shows which rows are not new, and what is usual.
        known = self._list_active_files(self.old_entries | self.entries)
        known = [file for file in known if is_live or not is_live_file(file.name)]
        new_masks = self._compute_new_masks(candidates, [] if is_live else known)
        unchecked = []
        for candidate in candidates:
            if error := self._find_copy_error(candidate, new_masks[candidate.file.key]):
                self._quarantine_file(candidate.source, candidate.seen_key, error)
            else:
                unchecked.append(candidate)
        files = [candidate.file for candidate in unchecked if new_masks[candidate.file.key].any()]
        if self.champion_run and not self.validator:  # the known files that were replaced had a wrong scale
            names = self.entries.keys() - {candidate.source.name for candidate in candidates}
            known = [file for file in known if file.name in names]
        time_ranges = {file.key: self._get_time_range(file) for file in [*files, *known]} if files else {}
        screening = Screening(self.recommender, files, new_masks, known, time_ranges, self.validator)
        errors = screening.find_errors() if files else {}
        for candidate in unchecked:
            if error := errors.get(candidate.file.key):
                self._quarantine_file(candidate.source, candidate.seen_key, error)
            else:
                self.new_names.add(candidate.source.name)
                self._accept_candidate(candidate)

    def _compute_new_masks(
        self, candidates: Sequence[_Candidate], known: Sequence[StoredFile]
    ) -> dict[str, np.ndarray]:
        """Returns, by each candidate's key, True for the rows that none of the `known` files has."""
        files = [candidate.file for candidate in candidates]
        if not (known := self._select_concurrent(known, files)):
            return {file.key: np.ones(file.row_count, bool) for file in files}
        overlaps = OverlapIndex([*files, *known], self.recommender)
        return {
            file.key: overlaps.compute_new_mask(
                file,
                overlaps.list_overlapping(file, known) + [each for each in known if each.name == file.name],
            )
            for file in files
        }

    def _find_copy_error(self, candidate: _Candidate, is_new: np.ndarray) -> str | None:
        """Checks for truncation and future times. Clears `is_new` for expired rows and future ones."""
        file, previous = candidate.file, candidate.previous
        if _get_read_settings(self.run) != self.champion_settings:
            self.reread_names.add(file.name)
        elif previous and 2 * file.row_count < previous.row_count >= 2 * MIN_COUNT and is_new.mean() < 0.5:
            return f"The file has {file.row_count:,} rows, but its last copy had {previous.row_count:,}."
        old_copies = [
            Copy(self._get_file(key), index) for key, index in self.indexes.items() if self.retention_days
        ]
        times = read_times(file, self.recommender)
        is_new &= ~compute_expired_mask(times, compute_retention_cutoff(old_copies, self.retention_days))
        error = find_future_error(times)
        is_new &= times <= get_max_time()
        return error

    def _accept_candidate(self, candidate: _Candidate) -> None:
        file, max_time = candidate.file, get_max_time()
        if (time_range := self._get_time_range(file)) and time_range[1] > max_time:
            times = read_times(file, self.recommender)
            if not find_future_error(times):  # otherwise it was accepted with these rows before
                file = store_selection(file, self.recommender, ["until", max_time], lambda: times <= max_time)
                row_count = candidate.file.row_count - file.row_count
                self._add_note(f"{file.name}: left out {row_count:,} rows with a timestamp in the future.")
        self.entries[candidate.source.name] = ManifestEntry(candidate.seen_key, file.key)

    def _quarantine_file(
        self, source: InputSource, seen_key: str, reason: str, *, is_readable: bool = True
    ) -> None:
        """Keeps the last valid copy active. Content that is in quarantine is not reported again."""
        old = self.old_entries.get(source.name)
        if old and old.last_seen_key == seen_key and old.is_quarantined:
            return
        reason = self.recommender.read_suppression_list().redact(reason)
        log.warning("Quarantined %s. %s", source.name, reason)
        is_same_url = old and old.query_digest == self.run.get_query_digest("source")
        self.entries[source.name] = ManifestEntry(
            last_seen_key=seen_key,
            active_key=old.active_key if old and is_same_url else None,
            quarantine_reason=reason,
            quarantine_time=datetime.now(UTC).isoformat(timespec="seconds"),
            quarantine_run_key=self.run.key,
            is_readable=is_readable,
        )

    # Selecting and recording

    def _index_copies(self, sources: Sequence[InputSource]) -> dict[str, Copy]:
        """Returns the active copies by name, in the order of `sources`, on which the fingerprint depends.

        Of two copies that overlap, the first to be accepted prevails.
        """
        entries = {
            source.name: self.entries[source.name] for source in sources if source.name in self.entries
        }
        files = {
            name: self._get_file(entry.active_key) for name, entry in entries.items() if entry.active_key
        }
        indexes = {name: self.indexes[file.key] for name, file in files.items() if file.key in self.indexes}
        # A file that has left is forgotten. If it returns, it is the later one.
        origins = {index.origin_key for index in indexes.values()}
        for name, index in indexes.items():
            indexes[name] = replace(
                index, overlapping_keys=tuple(key for key in index.overlapping_keys if key in origins)
            )
        new_files = [
            files[name] for name in sorted(files, key=self.new_names.__contains__) if name not in indexes
        ]
        earlier = [files[name] for name in indexes if not is_live_file(name)]
        compared = [file for file in new_files if not is_live_file(file.name)]
        earlier = self._select_concurrent(earlier, compared)
        involved = [*earlier, *compared]
        overlaps = OverlapIndex(involved, self.recommender) if len(involved) > 1 else None
        for file in new_files:
            overlapping = []
            if overlaps and not is_live_file(file.name):
                overlapping = overlaps.list_overlapping(file, earlier)
                earlier.append(file)
            keys = tuple(indexes[other.name].origin_key for other in overlapping)
            indexes[file.name] = CopyIndex(file.key, self._get_time_range(file), keys)
        return {name: Copy(file, indexes[name]) for name, file in files.items()}

    def _write_manifest(self, sources: Sequence[InputSource], copies: dict[str, Copy]) -> FileManifest:
        manifest, query_digest = {}, self.run.get_query_digest("source")
        for source in sources:
            if (entry := self.entries.get(source.name)) is None:
                continue
            if entry is not self.old_entries.get(source.name):
                entry = replace(entry, source_fingerprint=source.fingerprint)
            if copy := copies.get(source.name):
                entry = replace(entry, active_key=copy.file.key, index=copy.index)
            manifest[source.name] = replace(entry, query_digest=query_digest)
        if manifest != self.old_manifest:
            self.recommender.file_manifest.write(manifest)
        return manifest

    def _select_training_files(self, copies: dict[str, Copy]) -> list[StoredFile]:
        deduplication, files = Deduplication(list(copies.values()), self.recommender), []
        for name, copy in copies.items():
            files.append(file := deduplication.select_rows(copy))
            if name in self.new_names and not is_live_file(name) and file.row_count < copy.file.row_count:
                first, *others = (other.file.name for other in deduplication.list_overlapping(copy))
                self._add_note(
                    f"{name}: {copy.file.row_count - file.row_count:,} of its {copy.file.row_count:,} rows "
                    f"were already delivered by {first}{' and others' * bool(others)}, and count only once."
                )
        return [file for file in files if file.row_count]

    def _report_quarantined_files(self, manifest: FileManifest, *, has_usable_files: bool) -> None:
        quarantined = {name: entry for name, entry in manifest.items() if entry.is_quarantined}
        self.run.quarantined_files.write(
            {
                name: str(entry.quarantine_reason)
                for name, entry in quarantined.items()
                if entry.quarantine_run_key == self.run.key
            }
        )
        if has_usable_files:
            return
        for name, entry in quarantined.items():
            raise InvalidInputError(
                f"There is nothing to train on, because {name} is quarantined. {entry.quarantine_reason}"
            )
        raise build_empty_source_error(self.run.settings.source)

    def _add_note(self, note: str) -> None:
        log.info(note)
        self.notes.append(note)

    def _get_file(self, key: str) -> StoredFile:
        if key not in self.files:
            self.files[key] = self.recommender.get_file_directory(key).read_stored_file()
        return self.files[key]

    def _list_active_files(self, entries: FileManifest) -> list[StoredFile]:
        files = (self._get_file(entry.active_key) for entry in entries.values() if entry.active_key)
        return [file for file in files if file.row_count]

    def _get_time_range(self, file: StoredFile) -> TimeRange | None:
        if file.key not in self.time_ranges:
            self.time_ranges[file.key] = get_time_range(read_times(file, self.recommender))
        return self.time_ranges[file.key]

    def _select_concurrent(
        self, files: Sequence[StoredFile], others: Sequence[StoredFile]
    ) -> list[StoredFile]:
        """Returns those of `files` whose time range intersects that of one of `others`."""
        ranges = set(map(self._get_time_range, others))
        return [
            file for file in files if any(can_overlap(self._get_time_range(file), each) for each in ranges)
        ]


def _get_read_settings(run: RunDirectory) -> ReadSettings:
    values = run.settings_record.read().values  # not all are validated, since the model may be uninstalled
    return ReadSettings.from_values(
        **{name: values[name] for name in ReadSettings.model_fields if name in values}
    )


def _is_being_written(source: InputSource) -> bool:
    """Returns whether `source` is a file that has changed or disappeared since it was listed."""
    try:
        return isinstance(source, FileSource) and source.file.location.get_info() != source.file
    except FileNotFoundError:
        return True


def _is_permission_denied(source: InputSource) -> bool:
    try:
        if isinstance(source, FileSource):
            with source.file.location.open() as stream:
                stream.read(1)
    except PermissionError:
        return True
    return False
