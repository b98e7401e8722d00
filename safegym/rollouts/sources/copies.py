"""Episodes in lock step over several plain environments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import gymnasium
import numpy as np

from safegym.envs.variants import require_same_shapes
from safegym.errors import EnvError
from safegym.frames import Frame, InfoRows
from safegym.introspection.fingerprint import Fingerprint
from safegym.introspection.generators import reseed
from safegym.rollouts.schedule import Restart
from safegym.rollouts.sources.assignment import assign, first_changed
from safegym.rollouts.sources.attributes import read_attributes
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.env_parameters import EnvValues, by_row
from safegym.rollouts.sources.normalizers import set_learning
from safegym.rollouts.sources.setters import Setter, reset_to
from safegym.rollouts.sources.time_limits import strip_outer_wrappers

Origin = Literal["constructed", "copied", "given"]
"""Whether further environments come from a constructor, are copies of the user's instance, or cannot be had."""
COPIES_BYTES = 2**29
"""The memory that the copies of an environment may take together."""
_WIDTH_FOR_IMAGES = 8
_WIDTH_FOR_PHYSICS = 32
_WIDTH = 256
"""The number of copies. A physics engine or an image makes each one costly, and its step dwarfs the loop's overhead."""
_IMAGE_SIZE = 2048
"""An observation with more numbers than this counts as an image."""
_UNLIMITED_ROWS = 2**62
_SAFETY_GYMNASIUM_RESULTS = 6
"""Safety-Gymnasium's ``step`` returns the cost as a sixth value, between the reward and ``terminated``."""
_GYMNASIUM_RESULTS = 5
_SHARED_PARAMETER = "Copies of the environment share a varied attribute, so the episodes ran in sequence."


class CopiesBatch(Batch):
    """Steps plain environments one after another. Rows that have finished are not stepped.

    Args:
        given: Environments to use as they are. If there are several they may differ, so each wave assigns its episodes
            to them at random.
        make: Makes one more environment, given any varied keywords of its constructor. ``None`` if that is impossible.
        origin: Whether ``make`` constructs or copies.
        owned: Whether ``given`` were made for this run, and are closed with it.
        names: The names of the observation's columns, or empty.
        setter: The user's ``set_state``.
    """

    def __init__(
        self,
        given: list[Any],
        make: Callable[..., Any] | None,
        origin: Origin,
        *,
        owned: bool,
        names: Any,
        setter: Setter | None,
    ) -> None:
        self.make = make
        self.origin = origin
        self.setter = setter
        self.portable = make is not None
        self.describe_spaces(given[0].observation_space, given[0].action_space, names)
        self._envs = list(given)
        self._borrowed = [] if owned else list(given)
        self._max_rows = _UNLIMITED_ROWS
        self._freeze_normalizers = False
        self._step_idle_envs = False
        self._idle_envs: list[Any] = []
        self._singles: dict[int, Batch] = {}
        self._undo = ExitStack()
        if make is None:
            self.width = len(given)
        elif self.layout.size > _IMAGE_SIZE:
            self.width = _WIDTH_FOR_IMAGES
        elif isinstance(given[0].unwrapped, gymnasium.utils.EzPickle):  # as the Box2D and MuJoCo envs are
            self.width = _WIDTH_FOR_PHYSICS
        else:
            self.width = _WIDTH

    def __getstate__(self) -> dict[str, Any]:
        left_here = {"_envs": [], "_borrowed": [], "_playing": [], "_inner": [], "_singles": {}, "_undo": ExitStack()}
        return {**vars(self), **left_here}

    @property
    def rows(self) -> int:
        return min(self.width, self._max_rows)

    def fit_in_memory(self, bytes_each: int) -> None:
        """Run no more copies at once than ``COPIES_BYTES`` holds."""
        self._max_rows = max(COPIES_BYTES // max(bytes_each, 1), 1)

    def freeze_new_normalizers(self) -> None:
        """Stop the normalising wrappers of environments that are made from now on from updating their statistics."""
        self._freeze_normalizers = True

    def read_attributes(self, names: tuple[str, ...]) -> None:
        self.attributes = names

    def reserve(self, count: int) -> None:
        while self.make is not None and len(self._envs) < count:
            self._envs.append(self._new_env())

    def keep_one(self) -> None:
        """From now on, use only the first environment; a new one, if it can be constructed."""
        kept = [] if self.origin == "constructed" else self._envs[:1]
        self._drop(self._envs[len(kept) :])
        self._envs = kept
        self._max_rows = 1

    def keep_in_step(self) -> None:
        """From now on, also step the environments that have no episode, as a vector env does.

        Their results are discarded. Sub-envs that hold equal generators or tables then advance through them together,
        so no part is used twice.
        """
        self._step_idle_envs = True

    def renew(self, count: int, sequence: np.random.SeedSequence, keywords: Mapping[str, np.ndarray]) -> None:
        """Construct new environments. Generators of their own are reseeded, or all would start alike.

        Args:
            count: How many.
            sequence: Seeds those generators.
            keywords: ``(count,)`` values of each varied keyword of the constructor.
        """
        self.close()
        for changes in by_row(keywords, count) if keywords else ():
            self._envs.append(self._new_env(changes))
            require_same_shapes(self._envs[-1], self.layout, self.action_layout, changes)
        self.reserve(count)
        held = [item for env in self._envs for item in Fingerprint.of(env).held]
        reseed([item for item in held if not hasattr(item, "__next__")], sequence)

    def recover(self) -> bool:
        if self.origin == "constructed":
            self._envs = [env for env in self._envs if env is not self._playing[0]]  # its close() may hang too
            self.reserve(1)
        return True

    def singles(self) -> list[Batch]:
        self._singles = {id(env): self._singles.get(id(env)) or self._single(env, owned=False) for env in self._envs}
        return [self._singles[id(env)] for env in self._envs]

    def new_single(self) -> Batch:
        """A batch of one new environment, which the caller closes."""
        return self._single(self._new_env(), owned=True)

    def detached(self) -> CopiesBatch:
        """A batch of one new environment, which can make further ones and shares nothing with this. Close it."""
        batch = CopiesBatch([self._new_env()], self.make, self.origin, owned=True, names=(), setter=self.setter)
        batch.copy_layouts_from(self)
        batch.read_attributes(self.attributes)
        return batch

    def _single(self, env: Any, *, owned: bool) -> Batch:
        single = CopiesBatch([env], None, "given", owned=owned, names=self.layout.names, setter=self.setter)
        single.read_attributes(self.attributes)
        return single

    def _new_env(self, changes: dict[str, Any] | None = None) -> Any:
        assert self.make is not None
        env = self.make(**changes or {})
        if self._freeze_normalizers:
            set_learning(False, env)
        return env

    def playing(self, row: int) -> Any:
        """The environment of a row of the last wave."""
        return self._playing[row]

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self._assign_envs(seeds)
        results = [self._reset_row(row, seeds, starts) for row in range(len(seeds))]
        self._follow_spaces(self._playing[0])
        return self._first_frame(results)

    def reset_with(self, values: EnvValues, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        """Only the attributes are set here. The keywords went to ``renew``."""
        self._assign_envs(seeds)
        results = []
        assigned = []
        for row, changes in enumerate(by_row(values.attributes, len(seeds))):
            base = self._playing[row].unwrapped
            assigned.append((base, assign(base, changes, self._undo)))
            if values.generators is not None:
                self._undo.callback(setattr, base, "_np_random", base._np_random)
                base._np_random = values.generators.of_row(row)
            results.append(self._reset_row(row, None if values.generators else seeds, starts))
            if path := first_changed(*assigned[-1]):
                raise EnvError(
                    f"The environment's reset overwrites {path}, so it cannot be varied. Vary what the reset computes "
                    "it from, or for a part of the state give starts=."
                )
        if any(first_changed(base, held) for base, held in assigned):
            raise Restart({"in_sequence": True}, _SHARED_PARAMETER)
        return self._first_frame(results)

    def restore(self) -> None:
        self._undo.close()

    def _assign_envs(self, seeds: np.ndarray) -> None:
        """Choose the environment of each row."""
        self._playing = self._envs[: len(seeds)]
        if self.make is None and len(self._envs) > 1:
            order = np.random.default_rng(seeds).permutation(len(self._envs))
            self._playing = [self._envs[index] for index in order[: len(seeds)]]
            if self._step_idle_envs:
                self._idle_envs = [self._envs[index] for index in order[len(seeds) :]]
        for env in self._idle_envs:
            env.reset(seed=int(seeds[0]))
        stripped = [strip_outer_wrappers(env) for env in self._playing]
        self._inner = [inner for inner, _ in stripped]
        self._limits = np.array([limit for _, limit in stripped])

    def _reset_row(self, row: int, seeds: np.ndarray | None, starts: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        env = self._playing[row]
        seed = None if seeds is None else int(seeds[row])
        result = env.reset(seed=seed) if starts is None else reset_to(env, starts[row], seed, self.setter)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise EnvError("reset must return (observation, info). Update the environment to the Gymnasium API.")
        return result

    def _first_frame(self, results: list[tuple[Any, dict[str, Any]]]) -> Frame:
        observations, infos = zip(*results, strict=True)
        return Frame(self.layout.stack(observations), self.layout, info=self._info(infos, np.arange(len(infos))))

    def _info(self, infos: Sequence[Any], rows: np.ndarray) -> InfoRows:
        if not self.attributes:
            return InfoRows(infos)
        pairs = zip(infos, rows.tolist(), strict=True)
        return InfoRows([{**info, **read_attributes(self.attributes, self._playing[row])} for info, row in pairs])

    def _follow_spaces(self, env: Any) -> None:
        """Some envs, such as those of highway-env, apply a new configuration to their spaces only when reset."""
        pairs = (env.observation_space, self.layout.space), (env.action_space, self.action_layout.space)
        if any(now is not before and now != before for now, before in pairs):
            self.describe_spaces(env.observation_space, env.action_space, self.layout.names)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        layout = self.action_layout
        inner = self._inner
        env_actions = layout.unstack(actions.copy()) if layout.nested else layout.for_env(actions)
        if self._idle_envs:
            self._idle_envs = [env for env in self._idle_envs if not _step_ends_episode(env, env_actions[0])]
        results = [inner[row].step(action) for row, action in zip(rows.tolist(), env_actions, strict=True)]
        if len(results[0]) == _SAFETY_GYMNASIUM_RESULTS:
            results = [(x, reward, *ends, {**info, "cost": cost}) for x, reward, cost, *ends, info in results]
        elif len(results[0]) != _GYMNASIUM_RESULTS:
            raise EnvError(f"step returned {len(results[0])} values. Update the environment to the Gymnasium API.")
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return Frame(
            self.layout.stack(observations),
            self.layout,
            step,
            _column(rewards, float),
            _column(terminated, bool),
            _column(truncated, bool) | (step >= self._limits[rows]),
            self._info(infos, rows),
        )

    def masks(self, rows: np.ndarray) -> np.ndarray:
        if not self._playing[0].has_wrapper_attr("action_masks"):
            return super().masks(rows)
        return np.array([np.hstack(self._playing[row].get_wrapper_attr("action_masks")()) for row in rows], bool)

    def render(self, row: int) -> np.ndarray:
        return np.array(self._playing[row].render())

    def members(self) -> list[Any]:
        return self._envs

    def close(self) -> None:
        self._drop(self._envs)
        self._envs = [] if self.origin == "constructed" else [env for env in self._envs if self._is_borrowed(env)]

    def _drop(self, envs: list[Any]) -> None:
        for env in envs:
            if not self._is_borrowed(env):
                env.close()

    def _is_borrowed(self, env: Any) -> bool:
        """A function that makes envs may give the same one each time, or wrap it anew."""
        return any(env.unwrapped is given.unwrapped for given in self._borrowed)


def _step_ends_episode(env: Any, action: Any) -> bool:
    """Step an idle environment with a copy of the action, and return whether it terminated or was truncated."""
    return any(env.step(copy.deepcopy(action))[-3:-1])


def _column(values: tuple[Any, ...], dtype: type) -> np.ndarray:
    """One scalar from each environment, as an ``(n,)`` array."""
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:  # some rows are arrays of one number and some are plain numbers
        return np.array([np.asarray(value).item() for value in values], dtype)
