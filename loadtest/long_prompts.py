"""Streamed long prompts that share nothing, so that together they fill the KV cache.

locust -f loadtest/long_prompts.py --headless -H http://127.0.0.1:8080
"""

import secrets
import sys
from pathlib import Path

from locust import task

# Locust runs this file as a script, from any folder.
sys.path.append(str(Path(__file__).parents[1]))

from loadtest.scenario.lifecycle import Scenario
from loadtest.scenario.prose import prose
from loadtest.scenario.user import ModelUser


class Writer(ModelUser):
    scenario = Scenario(users=32, seconds=60)

    @task
    def ask(self) -> None:
        context = self.endpoint.context
        text = prose(self.random, self.random.randint(context // 2, context * 7 // 10))
        # The first word is not seeded, or a second run would find the first one's prompts in the cache.
        prompt = f"{secrets.token_hex(4)} {text}\n\nWrite a long story with these words."
        # No `ignore_eos`: SGLang reserves the whole output of such a request, and so never retracts it.
        self.chat([{"role": "user", "content": prompt}], self.random.randint(context // 64, context // 16))
