"""Reading a rig file. A mistake in it must never pass for a weaker demand."""

import difflib
import re
import sys
from collections import Counter
from typing import Any

from pydantic import ValidationError

from pcietopo.errors import InputError
from pcietopo.model.rig import RIG_VERSION, Place, Rig
from pcietopo.sources.text import PathLike, display_name, read_text, tidy

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FENCED = re.compile(r"^```\w*\n(.*?)^```", re.MULTILINE | re.DOTALL)
_OTHER_WORDS = {
    "count": "gpus",
    "lanes": "min_width",
    "generation": "min_gen",
    "speed": "min_gen",
    "name": "label",
    "path": "position",
    "slot": "position",
    "error_rate": "max_errors_per_hour",
}


def read_rig(path: PathLike) -> Rig:
    name, text = display_name(path), tidy(read_text(path))
    fenced = _FENCED.search(text)
    try:
        document = tomllib.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name}: this is not valid TOML ({error}). Put text in straight double quotes, as in "
            'riser = "x1"; `pcietopo export rig` writes a file to start from.'
        ) from error
    version = document.get("version")
    if isinstance(version, int) and version > RIG_VERSION:
        raise InputError(
            f"{name}: written for a newer pcietopo (rig format {version}; this release reads up "
            f"to {RIG_VERSION}). Upgrade pcietopo."
        )
    if not document.keys() - {"version"}:
        raise InputError(f"{name}: it asks for nothing. Start with a line such as gpus = 8.")
    try:
        rig = Rig.model_validate(document)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and is the better thing to report.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise InputError(f"{name}: {_explain(dict(first))}") from error
    _refuse_contradictions(rig, name)
    return rig


def _explain(error: dict[str, Any]) -> str:
    path = error["loc"]
    in_table = path[0] == "gpu" and len(path) > 2
    key = str(path[2] if in_table else path[0])
    where = f" in [[gpu]] number {path[1] + 1}" if in_table else ""
    if error["type"] == "missing":
        return f"there is no {key}{where}. `pcietopo export rig` lists this machine's."
    if error["type"] == "extra_forbidden":
        return f"unknown key {key!r}{where}. {_suggest(key, in_table)}"
    if key == "gpu":
        return "gpu must be a list of [[gpu]] tables. For the count, write gpus = 8."
    cause = error["msg"].removeprefix("Value error, ")
    return f"{key} = {error['input']!r:.60}{where} is not valid: {cause[0].lower()}{cause[1:]}."


def _suggest(key: str, in_table: bool) -> str:
    here, elsewhere = (Place, Rig) if in_table else (Rig, Place)
    if key in elsewhere.model_fields:
        return f"It belongs {'above the first' if in_table else 'under a'} [[gpu]] line."
    words = {word: valid for word, valid in _OTHER_WORDS.items() if valid in here.model_fields}
    words |= {valid: valid for valid in here.model_fields}
    (nearest,) = difflib.get_close_matches(key.lower()[:100], words, n=1, cutoff=0)
    return f"The nearest valid one is {words[nearest]!r}."


def _refuse_contradictions(rig: Rig, name: str) -> None:
    for key in ("position", "label"):
        values = Counter(filter(None, (getattr(place, key) for place in rig.gpu)))
        if twice := [value for value, uses in values.items() if uses > 1]:
            raise InputError(f"{name}: two [[gpu]] tables have the {key} {twice[0]!r}. Change one.")
    if rig.gpus is not None and len(rig.gpu) > rig.gpus:
        raise InputError(
            f"{name}: it says gpus = {rig.gpus} but has {len(rig.gpu)} [[gpu]] tables. Mend one."
        )
