import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import safegym as sg
from safegym.certification.envelopes.region_tests import alpha_left, entry_cuts, lowest_cut
from safegym.certification.estimate import Evidence
from safegym.certification.running.plan import Plan
from safegym.specs import Outcome
from tests.oracles.toys import Walk

SPEC = sg.ReachAvoid("x[0] <= 0.8", horizon=1)
GRID = np.linspace(-1, 1, 4001)[:, None]
TRUTH = (GRID[:, 0] <= 0.8) * stats.norm.cdf(0.8 - GRID[:, 0] - 0.5, scale=0.1)
"""One step of x + 0.5 + Normal(0, 0.1^2). Its mean is 0.65."""


def push(states):
    return np.full((len(states), 1), 0.5)


def certify(**options):
    return sg.certify(push, Walk, SPEC, n_jobs=1, **options)


@pytest.fixture(scope="module")
def refuted():
    return certify(threshold=0.95, episodes=4000)


def test_a_refuted_agent_has_a_true_envelope_near_the_largest_possible(refuted):
    envelope = refuted.envelope
    inside = envelope.contains(GRID)
    largest = (np.cumsum(TRUTH) / np.arange(1, len(GRID) + 1) >= 0.95).mean()
    assert refuted.verdict == "refuted" and not envelope.empty and envelope.lower == 0.95
    assert TRUTH[inside].mean() >= 0.95
    assert inside.mean() >= 0.95 * largest
    assert envelope.share == pytest.approx(inside.mean(), abs=0.03)
    assert "start distribution restricted to this region" in str(refuted)
    assert envelope.contains([-0.5]).tolist() == [True]
    assert envelope.contains([[5.0], [-50.0], [np.nan]]).tolist() == [False] * 3
    assert envelope.contains(np.empty((0, 1))).shape == (0,)


def test_the_testing_episodes_do_not_shape_the_proposal(refuted, monkeypatch):
    fitted = []
    fit = Evidence.fit
    monkeypatch.setattr(Evidence, "fit", lambda self: fitted.append(self) or fit(self))
    envelope = replace(refuted).envelope
    evidence = refuted.live.evidence
    assert max(fitted[0].log.episode.max(), fitted[0].samples.episodes.max(), len(fitted[0].outcomes) - 1) < 500
    tested = evidence.outcomes[500:][envelope.contains(evidence.starts[500:])]
    assert (envelope.episodes, envelope.successes) == (len(tested), (tested == Outcome.SUCCESS).sum())
    assert stats.binomtest(envelope.successes, envelope.episodes, 0.95, "greater").pvalue < 0.05


def test_a_certified_agent_gets_every_start_that_has_not_already_failed():
    envelope = certify(threshold=0.5, episodes=500, estimate=False).envelope
    assert (envelope.contains(GRID) == (GRID[:, 0] <= 0.8)).all()
    assert envelope.share == pytest.approx(0.9, abs=0.04) and envelope.lower == 0.5


@pytest.mark.parametrize("formula", ['info["x"] <= 2.5', 'until(x[0] <= 0, info["x"] >= -2.5)'])
def test_a_formula_that_reads_info_keeps_the_starts_that_succeed(formula):
    """Every start succeeds at once, by its reset's info. Judged by its state alone, it could seem to have failed."""
    cert = sg.certify(push, Walk, sg.Spec(formula, 1), threshold=0.9, episodes=100, estimate=False, n_jobs=1)
    assert (cert.verdict, cert.successes) == ("certified", 100)
    assert cert.envelope.contains(GRID).all()
    assert cert.envelope.share == 1
    assert cert.envelope.contains([[np.nan]]).tolist() == [False]


@pytest.mark.parametrize("options", [{"episodes": 3}, {"episodes": 90}])
def test_too_few_episodes_give_an_empty_envelope_and_the_remedy(options):
    envelope = certify(threshold=0.95, **options).envelope
    assert envelope.empty and envelope.share == envelope.lower == 0 and not envelope.contains(GRID).any()
    assert "number of episodes" in str(envelope)


def test_a_run_that_stopped_by_itself_has_an_envelope():
    cert = certify(threshold=0.65, max_episodes=1000, seed=2)
    assert cert.method == "anytime-valid" and not cert.certified
    inside = cert.envelope.contains(GRID)
    assert TRUTH[inside].mean() >= 0.65 and inside.mean() > 0.7


def test_its_box_is_true_and_nearly_as_large(refuted):
    inside = refuted.envelope.box.contains(GRID)
    assert TRUTH[inside].mean() >= 0.95
    assert inside.mean() >= 0.9 * refuted.envelope.contains(GRID).mean()


def test_a_run_that_is_refuted_at_once_gets_further_episodes_and_keeps_its_verdict():
    cert = certify(threshold=0.95)
    before = cert.to_dict()
    inside = cert.envelope.contains(GRID)
    assert cert.episodes < 50 and TRUTH[inside].mean() >= 0.95 and inside.mean() > 0.55
    assert {key: cert.to_dict()[key] for key in before} == before
    assert not np.isin(cert.live.evidence.starts, cert.extended.live.evidence.starts).any()


def test_no_further_episodes_are_run_for_an_agent_that_has_changed():
    gain = [0.5]
    cert = sg.certify(lambda states: np.full(len(states), gain[0]), Walk, SPEC, threshold=0.95, n_jobs=1)
    gain[0] = -1.0
    assert cert.envelope.empty


def test_a_finite_env_keeps_whole_cells():
    P = np.zeros((5, 1, 5))
    P[[0, 1, 2], 0, 3] = [0.01, 0.1, 0.6]
    P[[0, 1, 2], 0, 4] = [0.99, 0.9, 0.4]
    mdp = sg.tabular.MDP(P, unsafe=[3], goal=[4], initial=[0.3, 0.3, 0.4, 0, 0])
    options = {"env_kwargs": {"mdp": mdp}, "threshold": 0.9, "episodes": 2000}
    envelope = sg.certify(np.zeros(5, int), "safegym/MDP-v0", **options).envelope
    assert envelope.contains([[0], [1], [2], [3]]).tolist() == [True, True, False, False]


def test_it_needs_a_threshold_and_an_embedding():
    with pytest.raises(sg.SafeGymError, match="threshold="):
        _ = certify(episodes=20, estimate=False).envelope
    with pytest.raises(sg.SafeGymError, match="estimate on"):
        _ = certify(threshold=0.95, estimate=False).envelope


def test_a_stored_certificate_keeps_the_map_and_the_region(refuted, tmp_path):
    envelope = refuted.envelope
    path = tmp_path / "cert.json"
    refuted.save(path)
    loaded = sg.Certificate.load(path).envelope
    assert loaded == envelope and str(loaded) == str(envelope)
    assert (loaded.contains(GRID) == envelope.contains(GRID)).all()
    assert loaded.box.encode() == envelope.box.encode()
    safety = sg.Certificate.load(path).safety
    assert np.array_equal(
        [safety(GRID), *safety.interval(GRID)], [refuted.safety(GRID), *refuted.safety.interval(GRID)]
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"envelope": {"share": 1}}))
    with pytest.raises(sg.SafeGymError, match="damaged"):
        sg.Certificate.load(path)


@pytest.mark.parametrize(
    ("truth", "fixed", "runs"),
    [
        (lambda x: np.full(len(x), 0.7999), True, 1200),
        (lambda x: np.where(x < 0.7, 0.7999, 0.2), True, 600),
        (lambda x: np.where(x < 0.7, 0.7999, 0.75), False, 200),
        (lambda x: 1 - 0.8 * x, True, 200),
    ],
    ids=["flat", "flat, then a cliff", "stopped early", "sloping"],
)
def test_it_is_wrong_no_more_often_than_alpha(refuted, monkeypatch, truth, fixed, runs):
    """The proposal claims that safety falls with x. A certified verdict counts as a claim about all starts."""
    grid = (GRID + 1) / 2
    rng = np.random.default_rng(0)
    wrong = 0
    monkeypatch.setattr(Evidence, "fit", lambda self: (lambda states: 1 - 0.5 * states[:, 0], None))
    plan = Plan(0.8, 0.9, 400, fixed)
    log = SimpleNamespace(episode=np.zeros(1), take=lambda rows: None)
    base = replace(refuted, threshold=0.8, confidence=0.9, run=replace(refuted.run, planned=400, fixed=fixed))
    monkeypatch.setattr(sg.Certificate, "stopped_early", False)
    evidence = replace(refuted.live.evidence, spec=sg.ReachAvoid("x[0] <= 2", horizon=1), log=log)
    for _ in range(runs):
        starts = rng.random((400, 1))
        outcomes = np.where(rng.random(400) < truth(starts[:, 0]), Outcome.SUCCESS, Outcome.FAILURE)
        count, stop = plan.stop_within(SimpleNamespace(episodes=0, successes=0, undecided=0), outcomes)
        successes = int((outcomes[:count] == Outcome.SUCCESS).sum())
        live = base.live._replace(evidence=replace(evidence, starts=starts[:count], outcomes=outcomes[:count]))
        verdict = plan.verdict(*plan.bounds(successes, 0, count, stop))
        envelope = replace(base, verdict=verdict, episodes=count, successes=successes, stopped=stop, live=live).envelope
        claims = [region.contains(grid) for region in (envelope, envelope.box) if region is not None]
        wrong += any(inside.any() and truth(grid[inside, 0]).mean() < 0.8 for inside in claims)
    assert wrong <= stats.binom.ppf(0.99, runs, 0.1)


@pytest.mark.parametrize(("trials", "threshold"), [(20, 0.9), (100, 0.5), (400, 0.8), (700, 0.99)])
def test_the_verdict_and_the_regions_together_keep_alpha(trials, threshold):
    """At each true p, the regions get more than the verdict leaves only with a probability that fits in the rest."""
    plan = Plan(threshold, 0.95, trials, True)
    counts = np.arange(trials + 1)
    left = np.array([alpha_left(plan, count, trials, "planned") for count in counts])
    certifies = stats.binom.sf(counts - 1, trials, threshold) <= 0.05
    for p in threshold * (1 - np.geomspace(1e-9, 0.5, 40)):
        probabilities = stats.binom.pmf(counts, trials, p)
        worst = min(level + probabilities[~certifies & (left > level)].sum() for level in [0, *left])
        assert probabilities[certifies].sum() + worst <= 0.05 + 1e-9
    assert left[0] > 0.04  # a clear refutation leaves nearly all


def test_the_sequence_stops_at_a_failed_test_and_begins_again_at_an_entry():
    scores = np.repeat([0.9, 0.7, 0.5, 0.3], [100, 20, 1000, 1000])
    succeeded = np.isin(scores, [0.9, 0.5])  # success is 1, 0.83, 0.98 and 0.52 in the four nested regions
    assert lowest_cut(scores, succeeded, np.array([0.9, 0.9]), 0.9, 0.05, anytime=False) == pytest.approx(0.8)
    assert lowest_cut(scores, succeeded, np.array([0.9, 0.5]), 0.9, 0.05, anytime=False) == pytest.approx(0.4)
    assert lowest_cut(scores, succeeded, np.array([0.7, 0.3]), 0.9, 0.05, anytime=False) is None


def test_a_few_overconfident_scores_do_not_make_the_tests_begin_at_a_tiny_region():
    truth = np.concatenate([np.full(100, 0.96), np.linspace(0.9, 0, 400)])
    scores = np.concatenate([np.ones(12), truth[12:]])
    powers = []
    for seed in range(300):
        succeeded = np.random.default_rng(seed).random(500) < truth
        succeeded[:12] = True  # the luck that made the map overconfident
        _, main_cut = entry_cuts(scores, succeeded, testing=3500, threshold=0.9, confidence=0.95)
        inside = scores >= main_cut
        trials = 7 * inside.sum()
        too_few_to_pass = stats.binom.ppf(0.95, trials, 0.9)
        powers.append(stats.binom.sf(too_few_to_pass, trials, truth[inside].mean()))
    # The binomial test's exact power is 0.57 for the best twelve starts, and near 1 for the best hundred.
    assert np.mean(powers) > 0.95
