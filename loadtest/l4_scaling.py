"""The L4 benchmark's load: closed-loop users on /v1/completions, drawing from one set of payloads.

locust -f loadtest/l4_scaling.py --headless -H http://127.0.0.1:8080
"""

import sys
from pathlib import Path

from locust import task

# Locust runs this file as a script, from any folder.
sys.path.append(str(Path(__file__).parents[1]))

from loadtest.scenario.l4_workload import PAYLOADS, PUBLISHED_SECONDS, PUBLISHED_USERS
from loadtest.scenario.lifecycle import Scenario
from loadtest.scenario.user import ModelUser


class L4User(ModelUser):
    scenario = Scenario(PUBLISHED_USERS, PUBLISHED_SECONDS)

    @task
    def completion(self) -> None:
        self.complete(self.random.choice(PAYLOADS))
