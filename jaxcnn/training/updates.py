"""Calling any of optax's optimisers, including those that want more than a gradient at each step."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax import contrib

from jaxcnn.errors import JaxcnnError
from jaxcnn.training import paths

_UNUSABLE = {
    optax.LookaheadState: "lookahead needs two sets of parameters. Use its inner optimizer, with average=.",
    contrib.SAMState: "sam needs two gradients of each batch. Call it from a loop of your own.",
    contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd needs each example's own gradient, and would give no privacy on a batch's. "
        "Call it from a loop of your own, with jax.vmap(jax.grad(loss))."
    ),
}
# As the count of `reduce_on_plateau`, this never climbs to 1, where it would judge a batch's loss.
_WAITING = -(2**31) + 1


def init(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """An optimiser's first state. One that cannot work in a `Trainer` is refused."""
    state = optimizer.init(params)
    for kind, reason in _UNUSABLE.items():
        if _states(state, kind):
            raise JaxcnnError(f"this optimizer cannot work here: {reason}")
    if not _states(state, contrib.ReduceLROnPlateauState):
        return state
    # With an accumulation_size, the user has asked for the mean of that many batches' losses.
    probes = iter(_states(_after_one_update(optimizer, state, params, 0.0), contrib.ReduceLROnPlateauState))
    return _map_plateaus(lambda s: s._replace(count=jnp.where(next(probes).count, s.count, _WAITING)), state)


def update(
    optimizer: optax.GradientTransformation,
    gradients: Any,
    state: Any,
    params: Any,
    value: Any,
    value_fn: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """`optimizer.update`, with the loss and its function for line searches, Polyak steps and the like."""
    # `with_extra_args_support` goes by the type, and so would keep these from MultiSteps.
    kinds = [parameter.kind for parameter in signature(optimizer.update).parameters.values()]
    takes_more = (
        isinstance(optimizer, optax.GradientTransformationExtraArgs) or Parameter.VAR_KEYWORD in kinds
    )
    extras = {"value": value, "grad": gradients, "value_fn": value_fn} if takes_more else {}
    try:
        return optimizer.update(gradients, state, params, **extras)
    except TypeError as error:
        if "required keyword-only argument" not in str(error):
            raise
        raise JaxcnnError(
            f"this optimizer cannot work here: {error}. It is given value, grad and value_fn, but "
            "optax.chain keeps them from a MultiSteps inside it: put MultiSteps around the whole chain."
        ) from error


def end_epoch(optimizer: optax.GradientTransformation, state: Any, params: Any, loss: Any) -> Any:
    """The state after each `reduce_on_plateau` in it has seen an epoch's loss."""
    if not watches_epochs(state):
        return state
    ready = _map_plateaus(
        lambda s: s._replace(count=0 * s.count, avg_value=jnp.zeros_like(s.avg_value)), state
    )
    judged = iter(_states(_after_one_update(optimizer, ready, params, loss), contrib.ReduceLROnPlateauState))

    def settled(old: Any) -> Any:
        new = next(judged)._replace(count=jnp.int32(_WAITING))
        return jax.tree.map(lambda a, b: jnp.where(old.count < 0, a, b), new, old)

    return _map_plateaus(settled, state)


def watches_epochs(state: Any) -> bool:
    """Whether `end_epoch` has anything to do."""
    return bool(_states(state, contrib.ReduceLROnPlateauState))


def evaluation_params(state: Any, params: Any) -> Any:
    """The parameters that a schedule-free optimiser means for prediction, or None for any other."""
    if not (found := _states(state, contrib.ScheduleFreeState)):
        return None
    for each in found:  # under a mask, each holds a part of the parameters
        own = paths.overlaid(each.z, params)
        params = paths.overlaid(params, contrib.schedule_free_eval_params(each, own))
    return params


def _after_one_update(optimizer: optax.GradientTransformation, state: Any, params: Any, loss: Any) -> Any:
    """Feed a zero gradient, as often as it takes to pass through any MultiSteps."""

    def feed(state: Any) -> Any:
        return update(optimizer, optax.tree.zeros_like(params), state, params, loss, optax.tree.sum)[1]

    def is_gathering(state: Any) -> Array:
        return jnp.asarray(sum(each.mini_step for each in _states(state, optax.MultiStepsState)) > 0)

    return lax.while_loop(is_gathering, feed, feed(state))


def _states(state: Any, kind: type) -> list[Any]:
    """The states of one kind, at any depth."""
    found: list[Any] = [
        x for x in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind)) if isinstance(x, kind)
    ]
    return found + [inner for outer in found for inner in _states(tuple(outer), kind)]


def _map_plateaus(function: Callable[[Any], Any], state: Any) -> Any:
    def is_plateau(node: Any) -> bool:
        return isinstance(node, contrib.ReduceLROnPlateauState)

    return jax.tree.map(lambda x: function(x) if is_plateau(x) else x, state, is_leaf=is_plateau)
