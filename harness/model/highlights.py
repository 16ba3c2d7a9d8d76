"""Creates trace entries with a part that reports emphasize: an annotation or a fault label.

`TraceEntry.text` is always the complete line of a plain-text report. `TraceEntry.highlight`
repeats the emphasized part, so that no reader has to search `text` for a marker.
"""

from msgspec.structs import replace

from ninelives.harness.model.result import TraceEntry

ANNOTATION_SEPARATOR = "    <- "


def annotate_entry(entry: TraceEntry, annotation: str) -> TraceEntry:
    """Append `annotation`, which states how the entry violates a guarantee."""
    text = f"{entry.text}{ANNOTATION_SEPARATOR}{annotation}"
    return replace(entry, text=text, highlight=annotation)


def format_fault_marker(label: str) -> str:
    """Return the prefix of the `text` of an entry whose `highlight` is the fault label `label`."""
    return f"** {label} **"
