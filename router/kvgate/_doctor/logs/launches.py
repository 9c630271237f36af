"""Reads a log into what each launch of the engine did."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from kvgate._doctor.findings import Cause
from kvgate._doctor.logs import signatures
from kvgate._doctor.logs.scanner import Hit, Scanner
from kvgate._doctor.logs.signatures import Place, Step
from kvgate._doctor.setup import Setup
from kvgate._plan.engines.sglang import Sglang

_SETTING = re.compile(r"""(?<![\w.])(\w+)\\?['"]?(?:=|: )\\?['"]?([^\s,'"\\(){}]+)""")
_VERSION = re.compile(r"LLM engine \(v?([\w.+-]+)\)|server version ([\w.+-]+)")
#: A logged request holds whatever a user typed, error messages included.
_ECHO = re.compile(
    r"Received request|[Rr]equest \S+ details|Generated response|(?:Receive|Finish)[\w ]*: obj="
)
#: Exceptions that only pass on the news of another.
_ECHOED_ERROR = re.compile(
    r"root cause|EngineDeadError|failed to start|initialization failed|CancelledError|EOFError|cancelled|"
    r"Connection (?:closed|reset)|BrokenPipe|Executor failed"
)
_SMALLEST_WINS = ("kv_tokens", "kv_gib", "free_after_gib", "max_concurrency")


@dataclass
class Run:
    """One launch."""

    setup: Setup = field(default_factory=Setup)
    engines: set[str] = field(default_factory=set)
    figures: dict[str, float] = field(default_factory=dict)
    #: Whether it listed the settings that differ from their defaults.
    listed_changes: bool = False
    step: Step | None = None
    has_pool: bool = False
    places: set[Place] = field(default_factory=set)
    #: The first failure that concerns memory.
    failure: tuple[Cause, Hit] | None = None
    #: The first exception since the last sign of life, and the first since the engine said that it died.
    error: Hit | None = None
    last_words: Hit | None = None
    death: Hit | None = None
    kill: Hit | None = None
    was_stopped: bool = False
    preemption: Hit | None = None
    preemptions: int = 0
    saturation: Hit | None = None
    saturations: int = 0
    cache_reports: int = 0
    hit_shares: float = 0

    @property
    def has_ended(self) -> bool:
        return bool(self.failure or self.death or self.kill or self.was_stopped)

    def note_engine(self, _: Hit, engine: str) -> None:
        self.engines.add(engine)

    def note_step(self, hit: Hit, step: Step) -> None:
        was_starting = self.step not in (None, Step.READY) and Place.SERVING not in self.places
        if step is Step.READY and was_starting and not self.death:
            # It has started, so whatever failed on the way was retried or not needed.
            self.failure = self.kill = None
        # Other ranks carry on for a while after one has failed.
        if not self.has_ended:
            self.step = Step.READY if self.step is Step.READY else step
            self.has_pool |= step is Step.POOLED
            self.error = None
            self.places.clear()

    def note_settings(self, hit: Hit) -> None:
        line = hit.tail
        # The first of each name is the engine's own; later ones belong to a draft model or the like.
        values = dict(reversed(_SETTING.findall(line)))
        values.pop("version", None)
        self.setup.learn(values)
        self.listed_changes |= line.startswith("non-default")
        self.note_flags(hit)
        self.note_version(hit)

    def note_version(self, hit: Hit) -> None:
        if version := _VERSION.search(hit.tail):
            self.setup.version = version[1] or version[2]

    def note_flags(self, hit: Hit) -> None:
        if re.search(r"cuda.graph.max.bs.decode", hit.tail):
            self.setup.flags_like = Sglang.newest
        elif re.search(r"cuda.graph.max.bs\b", hit.tail):
            self.setup.flags_like = self.setup.flags_like or Sglang.oldest

    def note_figures(self, hit: Hit) -> None:
        for name, text in hit.match.groupdict().items():
            value = float(text.replace(",", ""))
            if name in _SMALLEST_WINS:
                value = min(value, self.figures.get(name, value))
            # A draft model's loading comes second, with the main model's weights already in place.
            if name != "free_before_gib" or name not in self.figures:
                self.figures[name] = value

    def note_frame(self, hit: Hit) -> None:
        if place := signatures.PLACES.get(hit.match[1]):
            self.note_place(hit, place)

    def note_place(self, _: Hit, place: Place) -> None:
        # A chained exception's outer frames come after its message. But so does the next step's failure.
        if not (self.failure and place is Place.DECODE):
            self.places.add(place)

    def note_failure(self, hit: Hit, cause: Cause) -> None:
        # A traceback may quote the source line that raises, just before the message with the figures.
        if self.failure is None or (self.failure[0] is cause and _is_source(self.failure[1])):
            head = hit.head
            if not _ECHO.search(head) and not (cause is not Cause.POOL_FULL and _is_warning(head)):
                self.failure = cause, hit

    def note_exception(self, hit: Hit) -> None:
        if self.was_stopped or self.last_words or (self.error and not self.death):
            return
        head = hit.head
        if _ECHO.search(head) or _is_warning(head) or _ECHOED_ERROR.search(head[-40:] + hit.tail[:400]):
            return
        if self.death:
            self.last_words = hit
        else:
            self.error = hit

    def note_death(self, hit: Hit) -> None:
        if self.death is None and not self.was_stopped and not _ECHO.search(hit.head):
            self.death = hit

    def note_kill(self, hit: Hit) -> None:
        if self.kill is None and not self.was_stopped and not _ECHO.search(hit.head):
            self.kill = hit

    def note_stop(self, hit: Hit) -> None:
        self.was_stopped |= not self.has_ended and not _ECHO.search(hit.head)

    def note_preemption(self, hit: Hit) -> None:
        if not _ECHO.search(hit.head):
            self.preemption = self.preemption or hit
            self.preemptions += 1

    def note_saturation(self, hit: Hit) -> None:
        self.saturation = hit
        self.saturations += 1

    def note_cache_use(self, hit: Hit) -> None:
        groups = hit.match.groupdict()
        self.cache_reports += 1
        if "percent" in groups:
            self.hit_shares += float(groups["percent"]) / 100
        else:
            self.hit_shares += int(groups["cached"]) / max(1, int(groups["cached"]) + int(groups["new"]))


def _is_warning(head: str) -> bool:
    """By vLLM's own prefix. A wrapper may call all that the engine writes to standard error a warning."""
    return bool(re.search(r"\b(?:WARNING|DEBUG) \d\d-\d\d ", head[:300]))


def _is_source(hit: Hit) -> bool:
    return bool(re.search(r"""(?:raise \w+\(|\s)f?\\?["']$""", hit.head[-80:]))


_Note = Callable[[Run, Hit], None]


def _rules() -> Iterator[tuple[str, _Note | None]]:
    """None marks a launch."""
    yield from ((pattern, None) for pattern in signatures.LAUNCHES)
    groups: list[tuple[tuple[str, ...], _Note]] = [
        (signatures.LAUNCHES + signatures.SETTINGS, Run.note_settings),
        ((r"server version \d", r"Dumping input data"), Run.note_version),
        ((r"set --cuda-graph-max-bs",), Run.note_flags),
        (signatures.FIGURES, Run.note_figures),
        ((signatures.FRAME,), Run.note_frame),
        (signatures.PREEMPTIONS + signatures.ABORTS, Run.note_preemption),
        (signatures.SATURATIONS, Run.note_saturation),
        (signatures.CACHE_USE, Run.note_cache_use),
        (signatures.EXCEPTIONS, Run.note_exception),
        (signatures.DEATHS, Run.note_death),
        (signatures.STOPS, Run.note_stop),
        (signatures.KILLS, Run.note_kill),
    ]
    groups += [(marks, partial(Run.note_engine, engine=name)) for name, marks in signatures.ENGINES.items()]
    yield from ((pattern, note) for patterns, note in groups for pattern in patterns)
    yield from ((text, partial(Run.note_step, step=step)) for text, step in signatures.STEPS.items())
    yield from ((text, partial(Run.note_place, place=at)) for text, at in signatures.PLACE_MESSAGES.items())
    yield from ((text, partial(Run.note_failure, cause=cause)) for text, cause in signatures.FAILURES.items())


def read_runs(path: str) -> list[Run]:
    """The log's last launches. A container that crashes in a loop may have logged thousands."""
    runs = deque([Run()], maxlen=8)
    for note, hit in Scanner(_rules()).scan(path):
        run = runs[-1]
        if note is not None:
            note(run, hit)
        elif run.has_ended or run.step is Step.READY:
            runs.append(Run())
    return list(runs)
