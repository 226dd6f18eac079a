"""Converting the documents of earlier format versions to the current one. Tensors keep their names."""

from typing import Any

from symnet.model.optimizer_state import ANY_SCHEDULE
from symnet.serialization.fields import fields, items, typed, whole


def upgrade_document(document: dict[str, Any], version: int) -> dict[str, Any]:
    """Return `document`, which has format `version`, in the current format."""
    for migrate in MIGRATIONS[version - 1 :]:
        document = migrate(document)
    return document


def _migrate_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one optimizer state without settings, and one step count that every schedule continues from."""
    model, counters, optimizer = fields(document, "model", "counters", "optimizer")
    groups = []
    if optimizer is not None:
        kind, slots, steps, skipped = fields(optimizer, "kind", "state", "steps", "skipped")
        param_count = len(typed(typed(model, dict).get("params"), list))
        groups = [
            {
                "params": [index],
                "kind": kind,
                "optimizer": None,
                "slots": slots,
                "updates": whole(steps) - whole(skipped_count, 0, steps),
                "schedule_steps": {ANY_SCHEDULE: steps},
            }
            for index, skipped_count in enumerate(items(skipped, param_count))
        ]
    training = {"counters": counters, "groups": groups, "partial_epoch": None, "early_stopping": None}
    return {"model": typed(model, dict) | {"dtype_explicit": True}, "training": training}


MIGRATIONS = [_migrate_version_1]
