"""`marginalize`: a model with its conjugate arguments integrated out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.probability.analysis.blocks import Block
from metatf.probability.analysis.models import Model
from metatf.probability.arguments import LogProb, ModelArguments, State
from metatf.probability.elimination.integrals import Integral
from metatf.probability.elimination.ordering import eliminate, eliminate_blocks, levels_above, marginal_of
from metatf.probability.runtime import tfb, tfd, tfp_random
from metatf.probability.transformed import Functions, Transformed, ends_in
from metatf.probability.vectors import scattered, with_columns

Seed: TypeAlias = int | Sequence[int] | tf.Tensor


def marginalize(
    model: LogProb, *example_args: State, arguments: Iterable[int | str] | None = None
) -> Marginalized:
    """Integrate the conjugate arguments out of a model, and give the model of the rest.

    An argument with any use that is not conjugate is left, with the reason in `skipped`. There is a warning
    if all are left. Each integral is checked against the model's own density before it is returned.

    Args:
        model: A Python function or `tf.function` of the state, or a joint distribution. Observed data belongs
            in the function's closure, or in the distribution's pins: every argument counts as a parameter.
        *example_args: A tensor, array, number or `tf.TensorSpec` for each argument, or a structure of them.
            They may have leading dimensions for chains, if the result has them too. A joint distribution
            needs none.
        arguments: The positions or names of the arguments to remove, instead of all that are conjugate.

    Raises:
        TargetError: if one of `arguments` cannot be removed whole, or the examples do not fit the model.
    """
    known = ModelArguments(model, example_args)
    integrals, skipped = eliminate(known.model, known.positions(arguments))
    why = known.reasons(skipped, skipped)
    if arguments is not None and skipped:
        raise TargetError(f"Cannot marginalize {why}")
    if not integrals:
        warnings.warn(f"No argument qualifies, so the model is unchanged. {why}", stacklevel=2)
    return Marginalized(known, integrals, skipped)


class Marginalized(Transformed):
    """What `marginalize` returns. Its state, `rest`, is the original's without the removed arguments.

    A packed vector that lost a slice stays in its place, and is that much shorter.
    """

    def __init__(self, arguments: ModelArguments, integrals: list[Integral], skipped: dict[int, str]) -> None:
        blocks = self._blocks = [integral.block for integral in integrals]
        super().__init__(arguments, sorted({block.position for block in blocks}), skipped)
        self._integrals, self._functions = integrals, _functions(self._model, integrals)
        self._left = {block.position: np.arange(block.width) for block in blocks}
        """The columns that remain of each argument that changed."""
        for block in blocks:
            self._left[block.position] = np.setdiff1d(self._left[block.position], block.columns)
        self._sliced = [position for position, columns in self._left.items() if len(columns)]
        self._kept = [p for p in self._kept if p not in self.changed or p in self._sliced]

    def _functions_for(self, model: Model) -> Functions:
        blocks = [Block.whole(model, block.position).in_columns(block.columns) for block in self._blocks]
        return _functions(model, eliminate_blocks(model, blocks))

    def conditional(self, *rest: State, **named: State) -> Mapping[int | str, tfd.Distribution]:
        """The distribution of each removed argument given the rest, by its position or its name.

        It is that of the argument as the model takes it, constrained or not. Its event is one chain's part.
        """
        state, names = self._state(rest, named), {self._model.names[p]: p for p in self.changed}
        return _ByArgument(names, functools.partial(self._conditional, state))

    def recover(self, *rest: State, seed: Seed | None = None, **named: State) -> State:
        """The original model's state: `rest`, and an exact draw of the removed arguments given it."""
        state = self._state(rest, named)
        # TFP takes a plain number for a stateful seed, which gives other draws at each call.
        seed = tfp_random.sanitize_seed([0, seed] if isinstance(seed, int | np.integer) else seed)
        for index in reversed(range(len(self._integrals))):
            own, seed = tfp_random.split_seed(seed)
            state = self._with(state, index, self._distribution(index, state).sample(seed=own))
        return self._arguments.structured(dict(enumerate(state)))

    def from_original(self, *state: State, **named: State) -> State:
        """The rest of a state of the original model, such as a sampler's start."""
        parts = self._arguments.parts(range(len(self._model.specs)), state, named)
        for position in self._sliced:
            parts[position] = tf.gather(parts[position], self._left[position], axis=-1)
        return self._arguments.structured({position: parts[position] for position in self._kept})

    def _state(self, given: Sequence[State], named: Mapping[str, State]) -> list[tf.Tensor]:
        """A state of the original's shapes, with `None` for a removed argument and zeros for a slice."""
        model, parts = self._model, dict(zip(self._kept, super()._state(given, named), strict=True))
        for position in self._sliced:
            name, part, left = model.names[position], parts[position], self._left[position]
            if not ends_in(part, tf.TensorShape([len(left)])):
                raise TargetError(f"{name!r} is of shape {part.shape}; {len(left)} of its elements are left.")
            parts[position] = scattered(part, left, model.specs[position].shape[-1])
        return [parts.get(position) for position in range(len(model.names))]

    def _distribution(self, index: int, state: list[tf.Tensor]) -> tfd.Distribution:
        """The conditional distribution of one integral's block, given the rest and the later blocks."""
        return self._integrals[index].conditional.distribution(self._run(f"conditional {index}", state))

    def _with(self, state: list[tf.Tensor], index: int, values: tf.Tensor) -> list[tf.Tensor]:
        """`state` with values for the block of an integral."""
        block = self._blocks[index]
        if len(block.columns) < block.width:
            old = state[block.position]
            old = tf.zeros([block.width], values.dtype) if old is None else old
            old += tf.zeros_like(values[..., :1])  # broadcast to the draws
            values = with_columns(old, block.columns, values)
        return [*state[: block.position], values, *state[block.position + 1 :]]

    def _conditional(self, state: list[tf.Tensor], position: int) -> tfd.Distribution:
        own = [index for index, block in enumerate(self._blocks) if block.position == position]
        own.sort(key=lambda index: self._blocks[index].elements[0])
        columns = np.concatenate([self._blocks[index].columns for index in own])
        above = levels_above(self._integrals, own)
        if not above and (len(own) == 1 or self._model.event(position).rank == 1):
            parts = [self._distribution(index, state) for index in own]
            return parts[0] if len(own) == 1 else tfb.Permute(np.argsort(columns))(tfd.Blockwise(parts))
        levels = sorted({*own, *above}, reverse=True)
        if not all(self._integrals[index].conditional.is_gaussian for index in levels):
            name = self._model.names[position]
            raise TargetError(f"{name!r} has no closed form given the rest alone. Draw it with `recover`.")
        values, event = self._responses(state, levels)[position], self._model.event(position)
        if position in self._sliced:
            values = tf.gather(values, np.sort(columns), axis=-1)
            event = event[:-1].concatenate([len(columns)])
        return _normal_of(values[0], values[1:] - values[0], event)

    def _responses(self, state: list[tf.Tensor], levels: list[int]) -> list[tf.Tensor]:
        """The state with Gaussian levels drawn, in which it is affine in their standard noise.

        Along a further leading dimension, that noise is first zero, and then 1 in each element alone.
        """
        chains = self._model.chains
        sizes = [len(self._blocks[index].elements) // chains.num_elements() for index in levels]
        for index, basis in zip(levels, tf.split(np.eye(1 + sum(sizes))[:, 1:], sizes, axis=1), strict=True):
            integral = self._integrals[index]
            loc, scale = self._run(f"conditional {index}", state)
            event = integral.model.outputs[1].shape.dims[chains.rank :]
            lead = loc.shape.rank - len(event) - (index != levels[0])
            basis = tf.reshape(tf.cast(basis, loc.dtype), [-1, *[1] * lead, *event])
            loc += scale * basis if scale.shape.rank == loc.shape.rank else tf.linalg.matvec(scale, basis)
            state = self._with(state, index, integral.conditional.distribution([loc, scale]).mean())
        return state


class _ByArgument(Mapping[int | str, "tfd.Distribution"]):
    """A mapping from positions that takes names too, and makes each entry when it is asked for."""

    def __init__(self, names: Mapping[str, int], make: Callable[[int], tfd.Distribution]) -> None:
        self._names, self._make = names, functools.cache(make)

    def __getitem__(self, key: int | str) -> tfd.Distribution:
        if key not in self:
            raise KeyError(f"{key!r} was not removed. These were: {', '.join(self._names) or 'none'}.")
        return self._make(self._names[key] if isinstance(key, str) else key)

    def __contains__(self, key: object) -> bool:
        return key in self._names or key in self._names.values()

    def __iter__(self) -> Iterator[int]:
        return iter(self._names.values())

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<the conditional distributions of {', '.join(self._names) or 'nothing'}>"


def _functions(model: Model, integrals: Sequence[Integral]) -> Functions:
    functions = {"log_prob": marginal_of(model, integrals)}
    for index, integral in enumerate(integrals):
        functions[f"conditional {index}"] = integral.model.giving(integral.model.outputs[1:])
    return functions


def _normal_of(mean: tf.Tensor, responses: tf.Tensor, event: tf.TensorShape) -> tfd.Distribution:
    """The distribution of `mean + sum(noise * responses, 0)`."""
    if event.rank == 0:
        return tfd.Normal(mean, tf.norm(responses, axis=0))
    flatten = tfb.Reshape([event.num_elements()], event)
    rows = flatten(responses)
    rows = tf.cast(tf.transpose(rows, [*range(1, rows.shape.rank - 1), 0, rows.shape.rank - 1]), tf.float64)
    root = tf.cast(tf.linalg.cholesky(tf.matmul(rows, rows, transpose_a=True)), mean.dtype)
    normal = tfd.MultivariateNormalTriL(flatten(mean), root)
    return normal if event.rank == 1 else tfb.Invert(flatten)(normal)
