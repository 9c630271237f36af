"""Ties a scenario to Locust's events: its flags, its start, its summary and its exit status."""

import json
import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from locust import events
from locust.env import Environment
from locust.runners import WorkerRunner

from loadtest.harness import host
from loadtest.scenario.endpoint import EndpointError, discover
from loadtest.scenario.run import Run, describe
from loadtest.scenario.tally import Tally

_log = logging.getLogger("kvgate.loadtest")


class Scenario:
    """Listens to Locust's events for one locustfile, which gives it the default users and seconds."""

    def __init__(self, users: int, seconds: int) -> None:
        self._defaults = {"num_users": users, "run_time": seconds}
        #: None until the server has been found.
        self.run: Run | None = None
        listeners: list[tuple[Any, Any]] = [
            (events.init_command_line_parser, self._add_flags),
            (events.init, self._check),
            (events.test_start, self._start),
            (events.spawning_complete, self._spawned),
            (events.reset_stats, self._reset),
            (events.report_to_master, self._report),
            (events.worker_report, self._merge),
            (events.test_stopping, self._stop),
            (events.quitting, self._judge),
            (events.quit, self._summarise),
        ]
        for event, listener in listeners:
            event.add_listener(listener)

    def _add_flags(self, parser: Any) -> None:
        parser.set_defaults(**self._defaults)
        add = parser.add_argument
        add("--api-key", default="", env_var="LOCUST_API_KEY", is_secret=True, help="Sent as a bearer token")
        add("--model", default="", help="The model to ask for. Defaults to the first that the server lists")
        add("--context", type=int, default=0, metavar="TOKENS", help="The context to size prompts for")
        add("--summary-file", metavar="FILE", include_in_web_ui=False, help="Write the summary there as JSON")

    def _check(self, environment: Environment, **_: object) -> None:
        self._environment = environment
        assert environment.parsed_options is not None
        self._options: Namespace = environment.parsed_options
        options = self._options
        if options.spawn_rate is None:
            # All users start at once, as in the published L4 benchmark. Locust warns of such a spawn rate,
            # but whoever runs it did not choose this one.
            options.spawn_rate = options.num_users
            logging.getLogger("locust.runners").addFilter(lambda line: "spawn rate" not in line.getMessage())
        # The web interface takes its address later, and a worker gets it from the master.
        if not options.headless or options.worker:
            return
        if options.num_users < 1:
            _log.error("--users must be 1 or more, not %d", options.num_users)
        elif options.summary_file and not Path(options.summary_file).parent.is_dir():
            _log.error("the folder of --summary-file %s does not exist", options.summary_file)
        else:
            self.run = self._prepare()
        if not self.run:
            sys.exit(2)

    def _prepare(self) -> Run | None:
        options = self._options
        try:
            endpoint = discover(self._environment.host, options.api_key, options.model, options.context)
        except EndpointError as error:
            _log.error("%s", error)
            return None
        # A worker skips the search for the server's process: it is slow, and the master's clock is running.
        return Run(endpoint, None if options.worker else host.listener(endpoint.url))

    def _start(self, **_: object) -> None:
        if self.run and self._options.headless:
            self.run.restart()
        else:
            self.run = self._prepare()

    def _spawned(self, **_: object) -> None:
        if self._environment.reset_stats:
            self._reset()

    def _reset(self) -> None:
        if self.run:
            self.run.restart()

    def _report(self, data: dict[str, Any], **_: object) -> None:
        if self.run:
            data["kvgate"] = {"tally": self.run.tally.export(), "cpu": self.run.own_cpu_percent()}
            self.run.tally = Tally()

    def _merge(self, client_id: str, data: dict[str, Any], **_: object) -> None:
        if self.run and "kvgate" in data:
            self.run.tally.merge(data["kvgate"]["tally"])
            self.run.workers[client_id] = data["kvgate"]["cpu"]

    def _stop(self, **_: object) -> None:
        if self.run:
            self.run.close()

    def _judge(self, environment: Environment, **_: object) -> None:
        """Fails a run in which no request finished. Locust itself fails only a run that had failures."""
        if isinstance(environment.runner, WorkerRunner):
            return
        if not self.run or self.run.tally.requests + self.run.tally.failures == 0:
            _log.error("no request finished: the server is stuck, or needs a longer --run-time")
            environment.process_exit_code = 1

    def _summarise(self, **_: object) -> None:
        if not self.run or isinstance(self._environment.runner, WorkerRunner):
            return
        summary = self.run.summary()
        # With --json, standard output is Locust's document.
        print(describe(summary), file=sys.stderr if self._options.json else sys.stdout)
        if self._options.summary_file:
            Path(self._options.summary_file).write_text(json.dumps(summary, indent=2) + "\n")
