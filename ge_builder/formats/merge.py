"""Save a loaded graph without losing what we did not understand in its file.

Three messages meet: the `original` from the file, the `baseline` that we would write for what was read from it, and
the `fresh` one that we would write now. What an edit changed between the last two is applied to the first.
"""

from __future__ import annotations

from ge_builder.formats.schema import Message


def apply_edits(original: Message, baseline: Message, fresh: Message) -> None:
    if baseline == fresh:
        return
    for field in original.DESCRIPTOR.fields:
        kept, before, after = (getattr(message, field.name) for message in (original, baseline, fresh))
        if field.name == "attr":
            _apply_to_map(kept, before, after)
        elif before == after:
            continue
        elif hasattr(kept, "extend"):
            _apply_to_list(kept, before, after, of_messages=field.message_type is not None)
        elif field.message_type is not None:
            kept.CopyFrom(after)
        else:
            setattr(original, field.name, after)


def _apply_to_map(kept: Message, before: Message, after: Message) -> None:
    for key in before:
        if key not in after and key in kept:
            del kept[key]
    for key in after:
        if key not in before or before[key] != after[key]:
            kept[key].CopyFrom(after[key])


def _apply_to_list(kept: Message, before: Message, after: Message, *, of_messages: bool) -> None:
    if of_messages and len(kept) == len(before) == len(after):
        for messages in zip(kept, before, after, strict=True):
            apply_edits(*messages)
    else:
        del kept[:]
        kept.extend(after)
