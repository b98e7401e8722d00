"""``train``: from the user's arguments to a trained, certified agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import polars
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.noise import ActionNoise

from safegym.arguments import level, whole_number
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.errors import ArgumentError
from safegym.frames import Frame, Layout
from safegym.frames.layers import layers, time_limit_of
from safegym.policies import Memory, Policy, as_policy
from safegym.policies.sb3.agent import SPEC_ATTRIBUTE, AgentOptions, SB3Policy
from safegym.policies.sb3.inputs import is_image, parts_of
from safegym.policies.sb3.live import from_live
from safegym.policies.sb3.wrappers import Wrappers
from safegym.policies.spec_memory import SpecMemoryPolicy
from safegym.rollouts import Setup, prepare
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.progress import Progress
from safegym.rollouts.seeds import ENV_SEED_LIMIT, seeded_globals, stream
from safegym.rollouts.sources.description import describe
from safegym.rollouts.sources.recipes import arguments_of
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.files import PathLike, writable
from safegym.training import models, snapshots
from safegym.training.choosing import certify_best, try_alpha
from safegym.training.progress import TrainingState, read_checkpoint, write_checkpoint
from safegym.training.replay_costs import ReplayCosts
from safegym.training.result import Training
from safegym.training.slots import Slot, training_batches
from safegym.training.trainer import Trainer
from safegym.training.vec_env import PenalizedVecEnv

_STEPS_PER_STEP_OF_HORIZON = 1500
_DEFAULT_STEPS = (150_000, 1_000_000)
"""By default, training takes ``_STEPS_PER_STEP_OF_HORIZON`` times the horizon, within this range."""


def train(
    algorithm: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    threshold: float = 0.95,
    confidence: float = 0.95,
    steps: int | None = None,
    seed: int | None = 0,
    n_envs: int | None = None,
    spec_memory: bool | None = None,
    max_episodes: int | None = None,
    callback: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    episode_timeout: float | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: Any = 0.0,
    action_delay: int = 0,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool = False,
    **algorithm_kwargs: Any,
) -> Training:
    """Train for the highest return subject to P(spec) >= threshold, and certify the result.

    The algorithm maximises the return less λ times a cost of 1 for a failure. The multiplier λ follows the measured
    risk of the deterministic policy. The best checkpoint that looks safe is then frozen and certified on fresh
    episodes. If it fails, safer ones are tried, and all the tries share 1 - confidence. Ctrl-C ends the training early,
    and the checkpoints so far are still tried.

    Args:
        algorithm: A class of SB3 or sb3-contrib, or its name. Or a trained model or its zip, to repair a copy of it.
        env: An id, an instance, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        threshold: The probability of success to reach.
        confidence: The probability that no try certifies falsely.
        steps: The env steps of training. By default 1,500 times the horizon, from 150,000 to a million.
        seed: Fixes the training and the certificate.
        n_envs: The envs that are trained on at once; by default 16 for an on-policy algorithm, and otherwise 1.
        spec_memory: Whether a new agent also sees the memory of the spec's monitor. By default, if the spec needs it.
        max_episodes: The most for one try at a certificate. More let training aim nearer to the threshold.
        callback: An SB3 callback, or a list of them.
        checkpoint: A file that keeps the progress. If it exists, training goes on from it, up to ``steps`` in all.
        progress: Whether to show progress on standard error; by default, on a terminal.
        n_jobs: The number of processes for the certificate.
        executor: A ``concurrent.futures`` executor or a Dask client, for the certificate.
        episode_timeout: Seconds after which an episode of the certificate is given up.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, as for ``certify``.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. An SB3 ``ActionNoise`` goes to the algorithm instead.
        action_delay: The steps by which each action is applied late.
        vecnormalize: The observation statistics of the agent to repair, as for ``load_policy``.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` that it was trained with.
        trust: Whether code from its files may run.
        **algorithm_kwargs: For the algorithm's constructor, such as ``policy``, ``gamma`` or ``tensorboard_log``.

    Returns:
        The agent, its certificate and the history. If no checkpoint is certified, the safest.

    Raises:
        SafeGymError: If an argument is wrong, the parts do not fit, or the checkpoint is of another training.
    """
    threshold = level("threshold", threshold)
    alpha = 1 - level("confidence", confidence, 0.5)
    max_episodes = None if max_episodes is None else whole_number("max_episodes", max_episodes)
    path = None if checkpoint is None else writable(checkpoint)
    if isinstance(action_noise, ActionNoise):
        algorithm_kwargs["action_noise"] = action_noise
        action_noise = 0.0
    options: dict[str, Any] = {
        "starts": starts,
        "set_state": set_state,
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "vary": vary,
        "sensor_noise": sensor_noise,
        "action_noise": action_noise,
        "action_delay": action_delay,
        "episode_timeout": episode_timeout,
    }
    algorithm = (models.algorithm_named(algorithm) if isinstance(algorithm, str) else None) or algorithm
    if isinstance(algorithm, type):
        if not issubclass(algorithm, BaseAlgorithm):
            raise ArgumentError(f"{algorithm.__name__} is not an algorithm of SB3. Give one such as PPO.")
        agent: Policy = _RandomAgent(needs_masks=algorithm.__name__.startswith("Maskable"))
    else:
        agent = as_policy(algorithm, vecnormalize=vecnormalize, frame_stack=frame_stack, trust=trust)
    setup = prepare(agent, _remakeable(env), spec, seed=seed, purpose="train", **options)
    job = setup.job
    assert job.spec is not None
    steps = whole_number("steps", steps or int(np.clip(_STEPS_PER_STEP_OF_HORIZON * job.spec.horizon, *_DEFAULT_STEPS)))
    length = _episode_length(setup)

    with ExitStack() as stack:
        stack.callback(job.close)
        stack.enter_context(seeded_globals(stream(job.seed, "train")))  # SB3 seeds the global generators
        progress_line = stack.enter_context(closing(Progress(progress)))
        claim = _claim(setup, algorithm, threshold, alpha)
        state, replay = read_checkpoint(path, claim) if path and path.exists() else (TrainingState(), {})
        rng = np.random.default_rng(stream(job.seed, "training episodes", len(state.history)))
        model, penalized, shares_env, seen_spec = _model_and_env(
            algorithm, setup, rng, length, steps, n_envs, spec_memory, algorithm_kwargs, trust
        )
        stack.callback(penalized.close)
        if not any(map(is_image, parts_of(model.observation_space).values())):  # a small network is slower on threads
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        freeze = partial(_frozen_policy, model, seen_spec)
        trainer = Trainer(
            job,
            penalized,
            state,
            freeze=freeze,
            save=lambda arrays: write_checkpoint(path, claim, state, arrays) if path else None,
            threshold=threshold,
            steps=steps,
            length=length,
            max_episodes=max_episodes,
            repairs=not isinstance(algorithm, type),
            shares_env=shares_env,
            progress_line=progress_line,
        )
        interrupted = _learn(model, trainer, replay, callback)

        if isinstance(env, str | None) and setup.source.recipe["id"]:  # with what a repaired agent's folder has added
            env = setup.source.recipe["id"]
            options["env_kwargs"], options["wrappers"] = arguments_of(setup.source.recipe)

        def certify_model(number: int, most: int) -> Certificate:
            policy = freeze()
            # The hash keeps these episodes apart from those of any certificate of an earlier agent with this seed.
            purpose = f"try {number} of {policy.describe()['sha256']}"
            running: dict[str, Any] = {
                "seed": job.seed,
                "purpose": purpose,
                "n_jobs": n_jobs,
                "executor": executor,
                "progress": progress,
            }
            test: dict[str, Any] = {
                "threshold": threshold,
                "confidence": 1 - try_alpha(alpha, number),
                "max_episodes": most,
            }
            return certify(policy, env, job.spec, estimate=False, **test, **running, **options)

        step, cert = certify_best(trainer, certify_model)
        _settle(model)
    return Training(
        model=model,
        policy=freeze(),
        certificate=cert,
        history=_history_table(state),
        step=step,
        tries=len(state.tries),
        confidence=confidence,
        aim=trainer.budget.aim,
        interrupted=interrupted or cert.stopped == "interrupted",
    )


class _RandomAgent(Policy):
    """Stands in for the agent that does not exist yet, while the env and the spec are checked."""

    stochastic = True

    def __init__(self, *, needs_masks: bool) -> None:
        self.needs_masks = needs_masks

    def check(self, states: Layout, actions: Layout | None) -> None:
        assert actions is not None
        self._explorer = Exploring(None, 1.0, actions)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return self._explorer.actions(frame, self._explorer.action_layout, rng, memory)


def _remakeable(env: Any) -> Any:
    """A function that makes the user's instance again, if its ``EnvSpec`` gives the same env. Otherwise ``env``.

    Box2D and MuJoCo envs cannot be copied, and training wants several. The certificate still runs in the instance.
    """
    if not isinstance(env, gymnasium.Env) or not isinstance(env.unwrapped, gymnasium.utils.EzPickle) or not env.spec:
        return env
    make = partial(gymnasium.make, env.spec)
    try:
        with closing(make()) as remade:
            return make if describe(remade).hashed == describe(env).hashed else env
    except (ValueError, TypeError):  # one of its wrappers does not record its arguments
        return env


def _episode_length(setup: Setup) -> int:
    """The env's own time limit, or the spec's horizon if that is longer or there is no limit."""
    assert setup.job.spec is not None
    limits = [limit for layer in layers(setup.source.env) if (limit := time_limit_of(layer))]
    return max(min(limits, default=1), setup.job.spec.horizon)


def _claim(setup: Setup, algorithm: Any, threshold: float, alpha: float) -> dict[str, Any]:
    """What must be the same for a checkpoint to belong to this training. The keys are quoted in an error message."""
    job = setup.job
    assert job.spec is not None
    return {
        "algorithm or agent": algorithm.__name__ if isinstance(algorithm, type) else setup.policy.describe()["sha256"],
        "env": setup.env_record()["sha256"],
        "spec": job.spec.encode(),
        "start distribution": None if job.starts is None else job.starts.encode(),
        "operating condition": job.conditions.encode(),
        "threshold": threshold,
        "confidence": 1 - alpha,
        "seed": job.seed,
    }


def _model_and_env(
    algorithm: Any,
    setup: Setup,
    rng: np.random.Generator,
    length: int,
    steps: int,
    n_envs: int | None,
    spec_memory: bool | None,
    keywords: dict[str, Any],
    trust: bool,
) -> tuple[Any, PenalizedVecEnv, bool, Specification | None]:
    """The model, its env, whether evaluations share that env, and the spec whose memory the agent sees, if any."""
    job = setup.job
    spec = job.spec
    assert spec is not None
    network: Any = getattr(setup.policy, "network", setup.policy)
    is_new = isinstance(algorithm, type)
    if is_new:
        shows_memory = spec.needs_memory if spec_memory is None else spec_memory
    else:
        shows_memory = isinstance(setup.policy, SpecMemoryPolicy)
        if not isinstance(network, SB3Policy):
            raise ArgumentError(
                "train takes an SB3 algorithm's class, or a trained model or its zip. Give one of those."
            )
        if spec_memory not in (None, shows_memory) or (shows_memory and setup.policy.spec.encode() != spec.encode()):  # type: ignore[attr-defined]
            raise ArgumentError("A trained agent keeps its inputs, the memory of its spec included. Train a new one.")
        models.algorithm_of(algorithm, network)
    count = models.default_env_count(algorithm, length) if n_envs is None else whole_number("n_envs", n_envs)
    batches, shares_env = training_batches(setup, count)
    slots = [Slot(batch, job, own_rng) for batch, own_rng in zip(batches, rng.spawn(len(batches)), strict=True)]
    env = PenalizedVecEnv(slots, spec, length, shows_memory=shows_memory)
    keywords = {"seed": int(rng.integers(ENV_SEED_LIMIT)), **keywords}
    if is_new:
        model: Any = models.new_model(algorithm, env, length, steps, keywords)
    else:
        model = models.copied_model(algorithm, network, env, length, keywords, trust)
    env.discount = getattr(model, "gamma", 1.0)
    if shows_memory:
        setattr(model, SPEC_ATTRIBUTE, spec.encode())
    return model, env, shares_env, spec if shows_memory else None


def _frozen_policy(model: Any, seen_spec: Specification | None) -> Policy:
    """A copy of the model's deterministic policy, with a copy of its normaliser."""
    wrappers = Wrappers.of(model.get_env())
    options = AgentOptions(vecnormalize=wrappers.normalizer if wrappers.normalize else False)
    network: Any = from_live(model, options, Wrappers())
    return network if seen_spec is None else SpecMemoryPolicy(network, seen_spec)


def _learn(model: Any, trainer: Trainer, replay: snapshots.Arrays, callback: Any) -> bool:
    """Train from the latest checkpoint, if there is one, up to ``trainer.steps``. Returns whether Ctrl-C ended it."""
    state = trainer.state
    if getattr(model, "replay_buffer", None) is not None:
        trainer.replay = ReplayCosts(model.replay_buffer)
        if replay:
            trainer.replay.restore(replay)
    model.num_timesteps = state.history[-1].step if state.history else 0
    if state.history:
        snapshots.restore(model, state.candidates[model.num_timesteps])
    trainer.set_multiplier(state.multiplier)
    trainer.init_callback(model)
    others = callback if isinstance(callback, list) else [callback] if callback else []
    interrupted = False
    try:
        if model.num_timesteps < trainer.steps:
            remaining = trainer.steps - model.num_timesteps
            model.learn(remaining, CallbackList([trainer, *others]), reset_num_timesteps=False)
    except KeyboardInterrupt:
        if not state.history:
            raise
        interrupted = True
    if state.history[-1].step != model.num_timesteps:
        trainer.evaluate()
        model.logger.dump(model.num_timesteps)
    trainer.save()
    return interrupted


def _settle(model: Any) -> None:
    """Freeze the normaliser, and make the last observation, which a zip stores, agree with the chosen statistics."""
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None:
        normalizer.training = False
    model._last_obs = model.get_env().reset()
    if normalizer is not None:
        model._last_original_obs = normalizer.get_original_obs()


def _history_table(state: TrainingState) -> polars.DataFrame:
    rows = [
        (step, measured.mean_return, measured.risk, multiplier, measured.episodes)
        for step, measured, multiplier in state.history
    ]
    return polars.DataFrame(rows, ["step", "return", "risk", "multiplier", "episodes"], orient="row")
