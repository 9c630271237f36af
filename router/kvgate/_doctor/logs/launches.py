"""Reads a log into a record of what each launch of the engine did. `diagnosis.py` judges that record."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvgate._doctor.common_patterns import (
    ALL_PATTERNS,
    SECONDARY_ERROR,
    TRACEBACK_FRAMES,
    TRACEBACK_START,
    any_of,
)
from kvgate._doctor.engines.registry import ENGINES, learn_settings
from kvgate._doctor.findings import Cause
from kvgate._doctor.log_patterns import LogPatterns, Place, Step
from kvgate._doctor.logs.error_causes import cause_in_words
from kvgate._doctor.logs.scanner import Hit, Scanner
from kvgate._doctor.setup import Setup

#: A container that crashes in a loop may have logged thousands of launches. Only the last few are kept.
_MAX_LAUNCHES = 8
#: How much of a line is searched: for its log level, and before and after the name of an exception.
_PREFIX_CHARS = 300
_EXCEPTION_NAME_CHARS = 40
_EXCEPTION_MESSAGE_CHARS = 400
#: How much of a message is searched for news of a recovery, which may follow the whole of PyTorch's message.
_RECOVERY_CHARS = 1000
#: How much of the text before a message is searched for the start of a string literal.
_SOURCE_LINE_CHARS = 80
#: Each GPU logs its own value of these figures, and the one with the least memory limits them all.
_FIGURES_OF_SMALLEST_GPU = ("kv_tokens", "kv_gib", "free_after_weights_gib", "max_concurrency")
#: `name=value` or `'name': value`, also with the quotes escaped as in a JSON log. A value in
#: quotes may have spaces and brackets, as a path does.
_SETTING = re.compile(
    r"""(?<![\w.])(\w+)\\?['"]?(?:=|: )\\?['"]?"""
    r"""((?<=['"])[^,'"\\=:]{1,256}(?=\\?['"])|[^\s,'"\\(){}]+)"""
)


_VERSION = any_of(lambda patterns: patterns.versions)
_LAUNCH_BEFORE_STEPS = any_of(lambda patterns: patterns.launches_before_steps)
_RUNNING_REQUESTS = any_of(lambda patterns: patterns.running_requests)
_QUOTED_REQUEST = any_of(lambda patterns: patterns.quoted_requests)
_WARNING = any_of(lambda patterns: patterns.warnings)
_RELAYED_ERROR = any_of(lambda patterns: patterns.relayed_errors)
#: Words by which a message says that its failure was not the end. Some engines' logs show no levels.
_RECOVERY = re.compile(r"[;,.] (?:[Rr]etrying|[Ff]alling back|[Ss]kipping)\b")
_PLACE_OF_FUNCTION = {
    function: place
    for patterns in ALL_PATTERNS
    for place, functions in patterns.functions.items()
    for function in functions.split()
}


class Failure(NamedTuple):
    cause: Cause
    hit: Hit


@dataclass
class Launch:
    """What one launch logged. Each `note_` method takes in one kind of message, in the order of the log."""

    setup: Setup = field(default_factory=Setup)
    #: The engines whose marks were seen.
    marked_engines: set[str] = field(default_factory=set)
    #: By the names of the groups in `LogPatterns.figures`.
    figures: dict[str, float] = field(default_factory=dict)
    #: Whether it listed all the settings that differ from their defaults, so that the rest are known too.
    unlisted_settings_are_defaults: bool = False

    step: Step | None = None
    has_kv_cache: bool = False
    #: The places in the tracebacks since the last step.
    places: set[Place] = field(default_factory=set)

    #: The first failure that concerns memory.
    failure: Failure | None = None
    #: The first exception since the last step.
    error: Hit | None = None
    #: The first message that the engine has died, and the first exception after it.
    death: Hit | None = None
    death_was_seen_from_outside: bool = False
    death_heads_its_exception: bool = False
    error_after_death: Hit | None = None
    #: The latest exception. In a chain it is the one that ended the process, and the first is its cause.
    last_error: Hit | None = None
    #: An exception that repeats another process's.
    relayed_error: Hit | None = None
    #: The last frame of the crash's first traceback, and whether another traceback has begun since.
    last_frame: Hit | None = None
    first_traceback_is_over: bool = False
    #: The first line since the last step that has the level of an error.
    error_line: Hit | None = None
    kill: Hit | None = None
    was_stopped: bool = False

    first_preemption: Hit | None = None
    preemptions: int = 0
    last_saturation: Failure | None = None
    saturations: int = 0
    #: The first other shortage that the engine lived with.
    survived_shortage: Hit | None = None
    prefix_cache_reports: int = 0
    #: The sum of the hit rates in those reports.
    hit_rate_sum: float = 0

    @property
    def has_ended(self) -> bool:
        return bool(self.failure or self.death or self.kill or self.was_stopped)

    @property
    def running_when_saturated(self) -> int | None:
        """How many requests were running when the KV cache was last reported full."""
        if self.last_saturation is None:
            return None
        hit = self.last_saturation.hit
        running = _only_group(_RUNNING_REQUESTS, hit.before + hit.rest)
        return None if running is None else int(running)

    def note_engine(self, _: Hit, engine: str) -> None:
        self.marked_engines.add(engine)

    def note_step(self, _: Hit, step: Step) -> None:
        was_starting = self.step not in (None, Step.READY) and Place.SERVING not in self.places
        if step is Step.READY and was_starting and not self.death:
            # The engine has started, so whatever failed on the way was retried or was not needed.
            self.failure = self.kill = None
        # After one parallel rank has failed, the others log their progress for a while. That must not count.
        if not self.has_ended:
            self.step = Step.READY if self.step is Step.READY else step
            self.has_kv_cache |= step is Step.KV_CACHE_ALLOCATED
            self.error = self.last_error = self.relayed_error = self.last_frame = self.error_line = None
            self.first_traceback_is_over = False
            self.places.clear()

    def note_settings(self, hit: Hit) -> None:
        # The first value of each name is the engine's own. Later ones belong to a draft model or the like.
        values = dict(reversed(_SETTING.findall(hit.rest)))
        # In such a line, a setting of this name is some component's version and not the engine's.
        values.pop("version", None)
        learn_settings(self.setup, values)
        self.note_release_hints(hit)
        self.note_version(hit)

    def note_defaults_omitted(self, _: Hit) -> None:
        self.unlisted_settings_are_defaults = True

    def note_version(self, hit: Hit) -> None:
        self.setup.version = _only_group(_VERSION, hit.rest) or self.setup.version

    def note_release_hints(self, hit: Hit) -> None:
        for patterns in ALL_PATTERNS:
            for pattern, release in patterns.release_hints.items():
                if re.search(pattern, hit.rest):
                    known = self.setup.release_with_same_flags
                    self.setup.release_with_same_flags = max(release, known or release)

    def note_figures(self, hit: Hit) -> None:
        for name, text in hit.match.groupdict().items():
            value = float(text.replace(",", ""))
            if name in _FIGURES_OF_SMALLEST_GPU:
                self.figures[name] = min(value, self.figures.get(name, value))
            elif name == "free_before_weights_gib":
                # A later value is from before a draft model, with the main model's weights already in place.
                self.figures.setdefault(name, value)
            else:
                self.figures[name] = value

    def note_traceback(self, _: Hit) -> None:
        self.first_traceback_is_over = self.last_frame is not None

    def note_frame(self, hit: Hit) -> None:
        if not self.was_stopped and not self.first_traceback_is_over:
            self.last_frame = hit
        if place := _PLACE_OF_FUNCTION.get(hit.match[1]):
            self.note_place(hit, place)

    def note_place(self, _: Hit, place: Place) -> None:
        # Frames after a failure's message still count, since a chained exception prints its outer frames
        # there. Frames of decoding do not: they come from the next step, which fails in turn.
        if not (self.failure and place is Place.DECODE):
            self.places.add(place)

    def note_failure(self, hit: Hit, cause: Cause) -> None:
        # A traceback may quote the source line that raises, just before the real message with the figures.
        if self.failure and not (self.failure.cause is cause and _is_source_code(self.failure.hit)):
            return
        # A warning is about a failure that the engine got over. But a full KV cache is trouble even then.
        is_harmless = cause is not Cause.KV_CACHE_FULL and _is_warning(hit)
        if not is_harmless and not _is_in_quoted_request(hit):
            self.failure = Failure(cause, hit)

    def note_exception(self, hit: Hit) -> None:
        if self.was_stopped or _is_in_quoted_request(hit) or _is_warning(hit):
            return
        text = hit.before[-_EXCEPTION_NAME_CHARS:] + hit.rest[:_EXCEPTION_MESSAGE_CHARS]
        if SECONDARY_ERROR.search(text):
            if _RELAYED_ERROR.search(text):
                self.relayed_error = self.relayed_error or hit
            return
        self.last_error = hit
        if self.death:
            self.error_after_death = self.error_after_death or hit
            return
        self.error = self.error or hit
        if self.step is Step.READY and not self.survived_shortage and cause_in_words(text):
            self.survived_shortage = hit

    def note_error_line(self, hit: Hit) -> None:
        if self.error_line is None and not self.was_stopped and not _is_in_quoted_request(hit):
            self.error_line = hit

    def note_death(self, hit: Hit, seen_from_outside: bool = False, is_heading: bool = False) -> None:
        if self.death is None and not self.was_stopped and not _is_in_quoted_request(hit):
            self.death, self.death_was_seen_from_outside = hit, seen_from_outside
            self.death_heads_its_exception = is_heading
            if is_heading:
                self.last_frame, self.first_traceback_is_over = None, False

    def note_kill(self, hit: Hit) -> None:
        if self.kill is None and not self.was_stopped and not _is_in_quoted_request(hit):
            self.kill = hit

    def note_stop(self, hit: Hit) -> None:
        if not self.has_ended and not _is_in_quoted_request(hit):
            self.was_stopped = True

    def note_preemption(self, hit: Hit) -> None:
        if not _is_in_quoted_request(hit):
            self.first_preemption = self.first_preemption or hit
            self.preemptions += 1

    def note_saturation(self, hit: Hit, cause: Cause) -> None:
        self.last_saturation = Failure(cause, hit)
        self.saturations += 1

    def note_survived_shortage(self, hit: Hit) -> None:
        if self.survived_shortage is None and not _is_in_quoted_request(hit):
            self.survived_shortage = hit

    def note_prefix_cache_report(self, hit: Hit) -> None:
        groups = hit.match.groupdict()
        self.prefix_cache_reports += 1
        if "percent" in groups:
            self.hit_rate_sum += float(groups["percent"]) / 100
        else:
            cached, new = int(groups["cached"]), int(groups["new"])
            self.hit_rate_sum += cached / max(1, cached + new)


def _only_group(alternatives: re.Pattern[str], text: str) -> str | None:
    """The text of the one group in whichever alternative matches first."""
    found = alternatives.search(text)
    return next(filter(None, found.groups())) if found else None


def _is_in_quoted_request(hit: Hit) -> bool:
    return bool(_QUOTED_REQUEST.search(hit.before))


def _is_warning(hit: Hit) -> bool:
    has_low_level = _WARNING.search(hit.before[:_PREFIX_CHARS])
    return bool(has_low_level or _RECOVERY.search(hit.before[-_PREFIX_CHARS:] + hit.rest[:_RECOVERY_CHARS]))


def _is_source_code(hit: Hit) -> bool:
    """Whether the message is the start of a Python string literal."""
    return bool(re.search(r"""(?:raise \w+\(|\s)f?\\?["']$""", hit.before[-_SOURCE_LINE_CHARS:]))


_Note = Callable[[Launch, Hit], None]


def _rules() -> Iterator[tuple[str, _Note | None]]:
    """Each pattern, with the method that takes in its matches. `None` marks where a launch may begin.

    Matches that start at the same character are handled in this order, so a new launch gets its own settings.
    """
    for patterns in ALL_PATTERNS:
        yield from ((pattern, None) for pattern in patterns.launches)
    yield TRACEBACK_START, Launch.note_traceback
    yield from ((frame, Launch.note_frame) for frame in TRACEBACK_FRAMES)
    for engine in ENGINES:
        yield from ((mark, partial(Launch.note_engine, engine=engine.name)) for mark in engine.log.marks)
    for patterns in ALL_PATTERNS:
        yield from _rules_of(patterns)


def _rules_of(patterns: LogPatterns) -> Iterator[tuple[str, _Note]]:
    kinds: list[tuple[tuple[str, ...], _Note]] = [
        (patterns.launches + patterns.settings, Launch.note_settings),
        (patterns.launches_omitting_defaults, Launch.note_defaults_omitted),
        (patterns.version_lines, Launch.note_version),
        (patterns.release_hint_lines, Launch.note_release_hints),
        (patterns.figures, Launch.note_figures),
        (patterns.preemptions + patterns.aborts, Launch.note_preemption),
        (patterns.survived_shortages, Launch.note_survived_shortage),
        (patterns.prefix_cache_reports, Launch.note_prefix_cache_report),
        (patterns.exceptions, Launch.note_exception),
        (patterns.error_lines, Launch.note_error_line),
        (patterns.crash_headings, partial(Launch.note_death, is_heading=True)),
        (patterns.deaths, Launch.note_death),
        (patterns.deaths_seen_from_outside, partial(Launch.note_death, seen_from_outside=True)),
        (patterns.stops, Launch.note_stop),
        (patterns.kills, Launch.note_kill),
    ]
    for kind, note in kinds:
        for pattern in kind:
            yield pattern, note
    for pattern, step in patterns.steps.items():
        yield pattern, partial(Launch.note_step, step=step)
    for pattern, place in patterns.place_messages.items():
        yield pattern, partial(Launch.note_place, place=place)
    for pattern, cause in patterns.saturations.items():
        yield pattern, partial(Launch.note_saturation, cause=cause)
    for pattern, cause in patterns.failures.items():
        yield pattern, partial(Launch.note_failure, cause=cause)


def read_launches(path: str) -> list[Launch]:
    """The last launches in a log, oldest first. There is always at least one."""
    launches = deque([Launch()], maxlen=_MAX_LAUNCHES)
    for note, hit in Scanner(_rules()).scan(path):
        launch = launches[-1]
        if note is not None:
            note(launch, hit)
        elif launch.has_ended or launch.step is Step.READY:
            # One launch lists its settings several times, so a list starts another only once it is over.
            launches.append(Launch())
        elif launch.step is not None and _LAUNCH_BEFORE_STEPS.match(hit.rest):
            # The launch before was killed as it started, which leaves nothing in a log.
            launches.append(Launch())
    return list(launches)
