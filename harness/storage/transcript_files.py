"""Reads and writes `transcript.json`. Equal transcripts are encoded as equal bytes."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from ninelives.crash.atomic_files import write_atomically
from ninelives.harness.model.errors import check_version
from ninelives.harness.model.transcript import VERSION, Transcript, TranscriptEntry, number_entries
from ninelives.harness.storage.user_files import read_user_file

TRANSCRIPT_FILE = "transcript.json"


def write_transcript(directory: Path, scenario_id: str, entries: Iterable[TranscriptEntry]) -> None:
    transcript = Transcript(scenario_id=scenario_id, entries=number_entries(entries))
    compact_json = msgspec.json.encode(transcript, order="deterministic")
    write_atomically(directory / TRANSCRIPT_FILE, msgspec.json.format(compact_json) + b"\n")


def read_transcript(path: Path) -> Transcript:
    """`path` is a run's directory, or a transcript of ninelives or of a testbed adapter."""
    path = path / TRANSCRIPT_FILE if path.is_dir() else path
    transcript = read_user_file(path, "a transcript", msgspec.json.Decoder(Transcript).decode)
    check_version(path, transcript.version, VERSION)
    return transcript
