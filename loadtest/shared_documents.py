"""Streamed questions on shared documents, some far more popular than others.

locust -f loadtest/shared_documents.py --headless -H http://127.0.0.1:8080
"""

import functools
import sys
from pathlib import Path
from random import Random

from locust import task

# Locust runs this file as a script, from any folder.
sys.path.append(str(Path(__file__).parents[1]))

from loadtest.scenario.lifecycle import Scenario
from loadtest.scenario.prose import prose
from loadtest.scenario.user import ModelUser

_DOCUMENTS = 64
_ZIPF_EXPONENT = 0.8
_POPULARITY = [place**-_ZIPF_EXPONENT for place in range(1, _DOCUMENTS + 1)]


@functools.cache
def _library(context: int) -> tuple[str, list[str]]:
    """The system prompt and the documents, which are the same in every process."""
    random = Random("documents")
    documents = [prose(random, random.randint(context // 8, context // 2)) for _ in _POPULARITY]
    return prose(random, context // 64), documents


class Reader(ModelUser):
    scenario = Scenario(users=64, seconds=60)

    @task
    def ask(self) -> None:
        system, documents = _library(self.endpoint.context)
        [document] = self.random.choices(documents, _POPULARITY)
        question = f"{document}\n\nWhat does this say about {prose(self.random, 40)}?"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        self.chat(messages, max_tokens=self.random.randint(16, 64))
