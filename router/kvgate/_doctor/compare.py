"""What changed since a profile was saved."""

from kvgate._doctor.profile import Entry, Profile
from kvgate._support.text import wrap

#: One sample of a time or a rate varies by this much with nothing changed. A change must exceed both.
_NOISE_FRACTION = 0.2
_NOISE_FLOOR = 0.05
#: The figures whose names end so are times and rates. The others are counts, in which any change matters.
_TIMING_SUFFIXES = ("_seconds", "_per_second")

_Value = bool | float | str | None


def comparison(before: Profile, after: Profile) -> list[str]:
    lines = [f"Since {before.saved_at:%Y-%m-%d %H:%M %Z}".rstrip() + ":"]
    unmatched = list(before.engines)
    has_several = len(before.engines) > 1 or len(after.engines) > 1
    for new in after.engines:
        # A lone entry matches whatever its source, since a replica may have moved to another port, and a log
        # has a new name each time.
        candidates = [old for old in unmatched if old.source == new.source or not has_several]
        if not candidates:
            lines.append(f"  {new.source} is new.")
            continue
        old = next((old for old in candidates if old.model == new.model), candidates[0])
        unmatched.remove(old)
        if has_several:
            lines.append(f"  {new.source}")
        indent = "    " if has_several else "  "
        changes = _changed_settings(old, new) + _changed_figures(old, new)
        for change in changes or ["Nothing has changed."]:
            lines += wrap(change, indent, indent + "  ")
    return lines + [f"  {old.source} was not examined this time." for old in unmatched]


def _changed_settings(old: Entry, new: Entry) -> list[str]:
    before, after = _all_but_figures(old), _all_but_figures(new)
    return [
        f"{name}: {_show(before.get(name))} -> {_show(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _all_but_figures(entry: Entry) -> dict[str, _Value]:
    return {
        "problem": f"{entry.problem.kind} ({entry.problem.stage})" if entry.problem else "none",
        "model": entry.model,
        "engine": entry.engine,
        "engine_version": entry.engine_version,
        **entry.settings,
    }


def _changed_figures(old: Entry, new: Entry) -> list[str]:
    changes = []
    for name, now in new.figures.items():
        then = old.figures.get(name, now)
        noise = max(_NOISE_FRACTION * then, _NOISE_FLOOR) if name.endswith(_TIMING_SUFFIXES) else 0
        if abs(now - then) > noise:
            percentage = f" ({(now - then) / then:+.0%})" if then > 0 and now > 0 else ""
            changes.append(f"{name}: {_show(then)} -> {_show(now)}{percentage}")
    return changes


def _show(value: _Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None:
        return "unset"
    return value if isinstance(value, str) else f"{value:,}".removesuffix(".0")
