"""Curves as lists of (step, value), read back with each dashboard's own code."""

import json
import struct
from collections import defaultdict

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tensorboard_events(folder):
    # Without purging, so that a doubled point would show.
    return EventAccumulator(str(folder / "tensorboard"), {"images": 0}, purge_orphaned_data=False).Reload()


def tensorboard_curves(folder):
    events = tensorboard_events(folder)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_records(folder):
    """W&B's transaction log is a LevelDB log of its protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, place, pending = path.read_bytes(), 7, b""
        while place + 7 <= len(content):
            if 2**15 - place % 2**15 < 7:
                place += 2**15 - place % 2**15
                continue
            _, length, kind = struct.unpack_from("<IHB", content, place)
            pending += content[place + 7 : place + 7 + length]
            place += 7 + length
            if kind in (1, 4):  # a whole record, or the last part of one
                yield Record.FromString(pending)
                pending = b""


def wandb_curves(folder):
    curves = defaultdict(list)
    for record in wandb_records(folder):
        if record.HasField("history"):
            values = {
                item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
            }
            for key, value in values.items():
                curves[key].append((values["_step"], value))
    return curves
