"""Profiles: diagnoses saved as JSON, for a later run to compare with.

The format is permanent. A new version needs a reader for the old.
"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from kvgate._doctor.findings import Diagnosis
from kvgate._doctor.printable import printable
from kvgate._support.errors import UserError

VERSION = 1
_MAX_PROFILE_BYTES = 16 << 20
#: How much of the path to a bad value an error message shows.
_MAX_PATH_PARTS = 4

_Text = Annotated[str, AfterValidator(printable)]


class Problem(BaseModel):
    """The `kind` of the gravest finding's cause, and the stage at which that kind was first found."""

    kind: _Text
    stage: _Text


class Entry(BaseModel):
    """One diagnosis. It has no text from a log or a reply, since that could contain a key."""

    source: _Text
    model: _Text | None = None
    engine: _Text
    engine_version: _Text | None = None
    settings: dict[_Text, bool | int | FiniteFloat | _Text]
    figures: dict[_Text, int | FiniteFloat]
    problem: Problem | None


class Profile(BaseModel):
    version: int
    saved_at: datetime
    engines: list[Entry] = Field(min_length=1)


def make_profile(diagnoses: list[Diagnosis]) -> Profile:
    now = datetime.now(UTC).replace(microsecond=0)
    return Profile(version=VERSION, saved_at=now, engines=[_entry(diagnosis) for diagnosis in diagnoses])


def _entry(diagnosis: Diagnosis) -> Entry:
    setup, problem = diagnosis.setup, None
    if diagnosis.findings:
        kind = diagnosis.findings[-1].cause.kind
        began = next(finding.stage for finding in diagnosis.findings if finding.cause.kind == kind)
        problem = Problem(kind=kind, stage=began.name.lower())
    return Entry(
        source=diagnosis.source,
        model=setup.model,
        engine=setup.engine,
        engine_version=setup.version,
        settings=setup.profile_settings(),
        figures=diagnosis.figures,
        problem=problem,
    )


def check_destination(path: Path) -> None:
    """Called before any load is sent. It refuses to overwrite anything but a profile, such as the log."""
    if path.is_dir() or not path.parent.is_dir():
        reason = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise UserError(f"cannot write {path}: {reason}")
    if path.is_file() and path.stat().st_size:
        try:
            read_profile(path)
        except UserError as error:
            raise UserError(f"--save replaces only a profile, and {error}") from None


def save_profile(profile: Profile, path: Path) -> None:
    try:
        path.write_text(profile.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def read_profile(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            # From bytes, so that a byte order mark and UTF-16 are understood.
            document = json.loads(file.read(_MAX_PROFILE_BYTES))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a profile: it is not JSON ({error})") from None
    if not isinstance(document, dict) or "version" not in document:
        raise UserError(
            f"{path} is not a profile: it has no version. `kvgate doctor --save FILE` writes one."
        )
    if isinstance(document["version"], int) and document["version"] > VERSION:
        raise UserError(f"{path} has version {document['version']}, and needs a newer kvgate than this.")
    try:
        return Profile.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:_MAX_PATH_PARTS]))
        raise UserError(f"{path} is not a profile: {printable(where)}: {first['msg']}") from None
