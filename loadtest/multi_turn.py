"""Streamed chats behind one long system prompt. Each turn sends back all that was said before.

locust -f loadtest/multi_turn.py --headless -H http://127.0.0.1:8080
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

_MOST_TURNS = 12
_CHANCE_OF_LEAVING = 0.1
_TEMPLATE_TOKENS_A_TURN = 16
# A reply can take more tokens as a prompt than it did to write, so a chat ends short of the context limit.
_MAX_CONTEXT_FRACTION = 0.85


@functools.cache
def _system_prompt(tokens: int) -> str:
    return prose(Random("chats"), tokens)


class Chatter(ModelUser):
    scenario = Scenario(users=64, seconds=60)

    @task
    def converse(self) -> None:
        context = self.endpoint.context
        used = context // 4
        messages = [{"role": "system", "content": _system_prompt(used)}]
        for _ in range(_MOST_TURNS):
            said = self.random.randint(context // 128, context // 13)
            max_tokens = self.random.randint(16, 64)
            used += said + max_tokens + _TEMPLATE_TOKENS_A_TURN
            if used > context * _MAX_CONTEXT_FRACTION:
                return
            messages.append({"role": "user", "content": prose(self.random, said)})
            reply = self.chat(messages, max_tokens)
            if reply is None or self.random.random() < _CHANCE_OF_LEAVING:
                return
            messages.append({"role": "assistant", "content": reply})
