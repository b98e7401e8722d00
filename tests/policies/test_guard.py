"""Functions that would tie the episodes of a batch together."""

import numpy as np
import pytest

import safegym as sg
from safegym.errors import PolicyError
from tests.oracles.toys import Hazard, Walk, idle
from tests.oracles.walks import walk_log


def run(policy, horizon=1, env=Hazard, **options):
    spec = sg.ReachAvoid("not terminated", horizon=horizon)
    return sg.certify(policy, env, spec, **{"episodes": 1000, "estimate": False, **options})


def late_coin(x):
    return np.full(len(x), int(x[0, 0] == 2 and np.random.random() < 0.5))


def coin_beside_noise(x):
    return (np.random.random(len(x)) > 1) | (np.random.random() < 0.5)


def unseeded_coin(x):
    return np.full(len(x), int(np.random.default_rng().random() < 0.5))


@pytest.mark.parametrize(("policy", "horizon"), [(late_coin, 3), (coin_beside_noise, 1), (unseeded_coin, 1)])
def test_a_coin_for_the_batch_is_flipped_for_each_episode(policy, horizon):
    outcomes = run(policy, horizon, episodes=4000).live.evidence.outcomes[2000:]
    assert np.mean(outcomes[1:] != outcomes[:-1]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    "noise",
    [
        lambda n: np.random.normal(size=n) * np.random.random(n),
        lambda n: np.where(np.random.random(n) < 0.1, np.random.randint(3, size=n), 0),
    ],
)
def test_chance_for_each_row_keeps_its_batches(noise):
    sizes = []
    cert = run(lambda x: sizes.append(len(x)) or (noise(len(x)) > 99), n_jobs=1)
    assert cert.run.repeatable and sum(size == 1 for size in sizes) < 200


def test_an_estimate_flips_the_coin_for_each_path():
    spec = sg.ReachAvoid(sg.Box(-0.6, 1), horizon=1)
    safety = sg.fit(walk_log(3000)).evaluate(lambda x: np.full(len(x), np.random.choice([-0.3, 0.3])), spec)
    assert safety([[-0.6]]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    "policy", [lambda x: x / np.linalg.norm(x), lambda x: -x if (np.abs(x) > 1.1).any() else np.zeros_like(x)]
)
def test_a_function_that_mixes_the_rows_is_refused(policy):
    with pytest.raises(PolicyError, match="each row"):
        run(policy, 30, Walk)


class Booster:
    """Crashes at its third call."""

    calls = 0

    def __call__(self, states):
        self.calls += 1
        return idle(states) + (self.calls == 3)


class Latch:
    """Pushes until it has once been past 0.5."""

    passed = False

    def __call__(self, states):
        self.passed = self.passed or bool((states > 0.5).any())
        return np.full(len(states), 0.0 if self.passed else 0.3)


def test_a_controller_is_reset_before_each_episode():
    class Resettable(Booster):
        def reset(self):
            self.calls = 0

    assert (run(Resettable(), 2).failures, run(Resettable(), 3).failures) == (0, 1000)


def test_one_that_remembers_and_has_no_reset_is_refused():
    with pytest.raises(PolicyError, match=r"`passed`.*reset\(\)"):
        sg.certify(Latch(), Walk, sg.ReachAvoid("x[0] < 9", horizon=20), starts=-1, set_state=place, estimate=False)


def place(env, state):
    env.x = state
    return state


def test_a_function_may_change_between_two_questions():
    choice = [0]
    policy = sg.as_policy(lambda x: idle(x) + choice[0])
    assert run(policy).failures == 0
    choice[0] = 1
    assert run(policy).failures == 1000
