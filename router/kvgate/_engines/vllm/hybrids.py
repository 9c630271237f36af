"""The cost of a request on vLLM when memory is not proportional to tokens.

All of a hybrid model's groups of layers draw on one pool of blocks. The metrics give the blocks of one
full-length request, but not how those divide among the groups.
"""

import math

from kvgate._engines.base import Cost

#: During prefill a sliding layer holds its window and a batch, which is at least this by default.
_LEAST_WINDOW = 2048
#: More than the sliding groups of any model, even counted in blocks of half the size.
_MOST_GROUPS = 16
#: More blocks than the recurrent states of any model take.
_MOST_STATES = 64


def cost_of(full_request: int, context: int, block: int, has_states: bool) -> Cost | None:
    """`None` for plain attention."""
    plain = math.ceil(context / block)
    extra = full_request - plain
    if has_states and extra > 0:
        linear = 1 if extra <= _MOST_STATES else full_request // plain
        return Cost("linear hybrid", fixed=full_request - linear * plain, linear=linear)
    if abs(extra) <= 1 + plain // 100:
        return None
    if extra < 0:
        return Cost("sliding window", windowed=1, window=full_request * block, linear=0)
    # Charging the extra blocks over the shortest window that they could have is an upper bound.
    windowed = min(math.ceil(extra / math.ceil(min(context, _LEAST_WINDOW) / block)), _MOST_GROUPS)
    window = math.ceil(extra / windowed) * block
    return Cost("hybrid, upper bound", windowed=windowed, window=window, is_bound=True)
