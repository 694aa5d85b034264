"""Incidents: a JSON file each, written once."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable

from smdebug_lite.core.typed import from_fields
from smdebug_lite.core.vitals import Incident
from smdebug_lite.storage.store import LocalStore, Store

FOLDER = "incidents"

_NAME = re.compile(r"\d{6}_\d{6}_.+\.json")


def incident_key(attempt: int, number: int, worker: str, suffix: str = ".json") -> str:
    """Where an incident, or a file that goes with it, lies."""
    return f"{FOLDER}/{attempt:06}_{number:06}_{worker}{suffix}"


def write_incident(store: LocalStore, attempt: int, number: int, incident: Incident) -> None:
    """Publish an incident. NaN and the infinities are written as Python's json module does."""
    content = json.dumps(dataclasses.asdict(incident), indent=1, default=str)
    store.put(incident_key(attempt, number, incident.worker), content.encode())


def read_incidents(store: Store, on_damage: Callable[[str, str], None]) -> list[Incident]:
    """Every incident, in the order of writing."""
    incidents = []
    for name in filter(_NAME.fullmatch, store.list(FOLDER)):
        try:
            incidents.append(from_fields(Incident, json.loads(store.read(f"{FOLDER}/{name}"))))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            on_damage(f"{FOLDER}/{name}", f"it is not an incident ({error!s:.80})")
    return incidents
