"""The snapshot file: versioned JSON."""

import json
import re

from pydantic import ValidationError

from pcietopo.errors import InputError
from pcietopo.model.snapshot import SNAPSHOT_FORMAT, SNAPSHOT_VERSION, Snapshot

# With the fence or the prose of a forum post around it, too.
_START = re.compile(rf'\A\s*{{|{{(?=[^{{}}]{{0,500}}"format": ?"{SNAPSHOT_FORMAT}")')


def looks_like_json(text: str) -> bool:
    return _START.search(text) is not None


def parse_snapshot(text: str, name: str) -> Snapshot:
    again = "Save it again with `pcietopo snapshot -o FILE`."
    start = _START.search(text)
    try:
        document, _ = json.JSONDecoder().raw_decode(text, start.end() - 1 if start else 0)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: damaged JSON ({error}). {again}") from error
    if document.get("format") != SNAPSHOT_FORMAT:
        raise InputError(
            f"{name}: this JSON is not a snapshot. Make one with `pcietopo snapshot -o FILE`."
        )
    version = document.get("version")
    if isinstance(version, int) and version > SNAPSHOT_VERSION:
        raise InputError(
            f"{name}: written by a newer pcietopo (snapshot format {version}; this release "
            f"reads up to {SNAPSHOT_VERSION}). Upgrade pcietopo."
        )
    # `snapshot --json` adds the fields that every JSON answer has.
    facts = {key: value for key, value in document.items() if key not in ("schema", "assumptions")}
    try:
        return Snapshot.model_validate_json(json.dumps(facts))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{name}: damaged snapshot ({where}: {first['msg']}). {again}") from error
