"""What would help a deployment that does not fit. Each effect comes from planning the change afresh."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvgate._plan.engines.rules import Deployment
from kvgate._plan.models.weights import counted_bytes, weight_bits
from kvgate._plan.planner import Plan, make_plan

_SMALL_GRAPH_BATCH = 16
_GPU_COUNTS = (2, 4, 8, 16)
# A context below this fits by arithmetic, but serves nobody.
_SHORTEST_CONTEXT = 256
# A pile of sacrifices is worth proposing only if it leaves this much.
_USEFUL_CONTEXT = 8192


@dataclass(frozen=True)
class Remedy:
    change: str
    flags: tuple[str, ...]
    plan: Plan
    flags_suffice: bool = True
    """False when it takes another checkpoint."""

    @property
    def fits(self) -> bool:
        return self.plan.problem is None

    def then(self, other: "Remedy") -> "Remedy":
        change, flags = f"{self.change}, {other.change}", self.flags + other.flags
        return Remedy(change, flags, other.plan, self.flags_suffice and other.flags_suffice)


def remedies(plan: Plan) -> list[Remedy]:
    """Those that are enough come first, cheapest first; then the others, by how near they get."""
    if plan.problem is None:
        return []
    found = [remedy for change in _CHANGES if (remedy := _attempt(change, plan))]
    enough = [remedy for remedy in found if remedy.fits]
    helping = sorted(
        (remedy for remedy in found if not remedy.fits), key=lambda remedy: shortfall(remedy.plan)
    )
    # A wrong fraction hides a context that is too long, so correct both at once.
    fraction = _fraction(plan) if plan.problem.kind != "context" else None
    if fraction and not fraction.fits and (both := _with_context(fraction)):
        enough.insert(0, both)
        helping.remove(fraction)
    # Several changes together may get by on fewer GPUs than any single one.
    fewest = min((remedy.plan.deployment.tp for remedy in enough), default=_GPU_COUNTS[-1] + 1)
    if together := _together(plan, fewer_than=fewest):
        enough.insert(0, together)
    return enough + helping


def shortfall(plan: Plan) -> int:
    """The bytes that one GPU lacks for the overheads and one full request."""
    lacking = max(0, plan.pool.request_bytes - (plan.kv or 0))
    return lacking + (max(0, -plan.split.slack) if plan.split else 0)


Change = Callable[[Plan], Remedy | None]


def _attempt(change: Change, plan: Plan) -> Remedy | None:
    remedy = change(plan)
    if remedy is None or remedy.fits or change is _fraction:
        return remedy
    return remedy if shortfall(remedy.plan) < shortfall(plan) else None


def _with_context(remedy: Remedy) -> Remedy | None:
    shorter = _context(remedy.plan)
    return remedy.then(shorter) if shorter and shorter.fits else None


def _together(plan: Plan, fewer_than: int) -> Remedy | None:
    """On the fewest GPUs possible, piles changes up until a shorter context can do the rest."""
    now = plan.deployment.tp
    for tp in (tp for tp in (now, *_larger_splits(plan)) if tp < fewer_than):
        pile = None if tp == now else _on_gpus(plan, tp)
        for change in (_fraction, _four_bit_weights, _fp8_kv, _graph_batch):
            if done := _finished(pile):
                return done
            if step := _attempt(change, pile.plan if pile else plan):
                pile = pile.then(step) if pile else step
        if done := _finished(pile):
            return done
    return None


def _finished(pile: Remedy | None) -> Remedy | None:
    if pile is None or pile.fits:
        return pile
    both = _with_context(pile)
    return both if both and both.plan.deployment.context >= _USEFUL_CONTEXT else None


def _fraction(plan: Plan) -> Remedy | None:
    """The largest fraction that leaves the margin free, if it is a move in the right direction."""
    if plan.split is None:
        return None
    for percent in range(99, 0, -1):
        trial = make_plan(replace(plan.deployment, fraction=percent / 100, kv=None))
        rules = trial.deployment.rules
        if trial.split is None or trial.split.kv == 0:
            return None
        if trial.split.slack > rules.margin(trial.split):
            lower = plan.split.slack < 0
            if not lower and trial.split.kv <= plan.split.kv:
                return None
            change = "a lower memory fraction" if lower else "a higher memory fraction"
            return Remedy(change, (f"{rules.fraction_flag} {percent / 100:g}",), trial)
    return None


def _graph_batch(plan: Plan) -> Remedy | None:
    before = plan.deployment
    if plan.split is None or before.rules.graph_batch <= _SMALL_GRAPH_BATCH:
        return None
    after = replace(before, graph_batch=_SMALL_GRAPH_BATCH)
    if before.graphs:
        after = replace(after, graphs=before.graphs * after.rules.graphs() // before.rules.graphs())
    return Remedy(
        "smaller graph batches",
        (after.rules.graph_batch_flag(after.version, _SMALL_GRAPH_BATCH),),
        make_plan(after),
    )


def _context(plan: Plan) -> Remedy | None:
    longest = plan.longest_context
    # Rounded down by the doubt in an estimated pool, so that the advice holds on the real one.
    if plan.token_range and plan.pool.tokens:
        longest = max(longest // 2, longest * plan.token_range[0] // plan.pool.tokens)
    context = longest - longest % (1024 if longest >= 1024 else _SHORTEST_CONTEXT)
    if not context or plan.pool.concurrency >= 1:
        return None
    after = replace(plan.deployment, context=context)
    return Remedy("a shorter context", (f"{after.engine.context_flag} {context}",), make_plan(after))


def _fp8_kv(plan: Plan) -> Remedy | None:
    if plan.deployment.element == 1:
        return None
    after = replace(plan.deployment, kv_dtype="fp8")
    return Remedy("FP8 KV", (after.rules.kv_dtype_flag(after.kv_dtype),), make_plan(after))


def _quantised(plan: Plan, bits: float, change: str) -> Remedy | None:
    model = plan.deployment.model
    present = weight_bits(model)
    if plan.weights is None or present is None or present < 1.5 * bits:
        return None
    before, after = counted_bytes(model, present), counted_bytes(model, bits)
    weights = int(plan.weights * (after / before if before and after else bits / present))
    return Remedy(change, (), _with_weights(plan, plan.deployment, weights), flags_suffice=False)


def _eight_bit_weights(plan: Plan) -> Remedy | None:
    return _quantised(plan, 8, "a checkpoint with 8-bit weights")


def _four_bit_weights(plan: Plan) -> Remedy | None:
    return _quantised(plan, 4.25, "a checkpoint with 4-bit weights")


def _more_gpus(plan: Plan) -> Remedy | None:
    """The fewest that fit, or else the most that the model splits over."""
    options = [_on_gpus(plan, tp) for tp in _larger_splits(plan)]
    return next((option for option in options if option.fits), options[-1] if options else None)


def _larger_splits(plan: Plan) -> list[int]:
    return [tp for tp in _GPU_COUNTS if tp > plan.deployment.tp and plan.deployment.model.splits_over(tp)]


def _on_gpus(plan: Plan, tp: int) -> Remedy:
    before = plan.deployment
    after = _with_weights(plan, replace(before, tp=tp), plan.weights and plan.weights * before.tp // tp)
    return Remedy(f"{tp} GPUs", (f"{before.engine.tp_flag} {tp}",), after)


def _with_weights(plan: Plan, after: Deployment, weights: int | None) -> Plan:
    # A pool of a given size gains what the weights give up, unless that memory was never there.
    if after.kv and plan.weights and weights and (plan.split is None or plan.split.slack >= 0):
        after = replace(after, kv=after.kv + plan.weights - weights)
    return make_plan(replace(after, weights=weights))


# From the cheapest: settings, then accuracy, then hardware.
_CHANGES: tuple[Change, ...] = (
    _fraction, _graph_batch, _context, _fp8_kv, _eight_bit_weights, _four_bit_weights, _more_gpus,
)  # fmt: skip
