import json
import pickle

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import safegym as sg
from safegym.errors import ArgumentError, DataError, PolicyError
from safegym.report.pages.command import certify_command
from tests.policies.agents import CHOICE, IMAGE, TORQUE, VECTOR, Noise, make
from tests.policies.exports import BALANCE, Deterministic, acted, exported, graph, linear, written

STATES = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
UPRIGHT = sg.ReachAvoid("abs(x[2]) < 0.04", horizon=10)
RUN = {"episodes": 40, "estimate": False}
TWO = spaces.Discrete(2)


@pytest.fixture
def load(tmp_path):
    return lambda model, **options: sg.load_policy(written(model, tmp_path / "a.onnx"), **options)


def sha256(agent, **options):
    return sg.load_policy(agent, **options).describe()["sha256"]


@pytest.mark.parametrize("shape", [("n", 4), (1, 4), (3, 4), (4,), None])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_batch_axis_and_float_type(load, shape, dtype):
    clear = STATES[np.abs(STATES @ BALANCE[:, 1]) > 0.02]
    actions = acted(load(linear(shape=shape, dtype=dtype)), clear, VECTOR, TWO)
    assert np.array_equal(actions[:, 0], clear @ BALANCE[:, 1] > 0)


def test_a_file_gets_the_counts_of_its_formula_and_verifies(tmp_path):
    path = written(linear(), tmp_path / "a.onnx")
    cert = sg.certify(path, "CartPole-v1", UPRIGHT, **RUN)
    plain = sg.certify(lambda x: x @ BALANCE[:, 1] > 0, "CartPole-v1", UPRIGHT, **RUN)
    assert 0 < cert.failures == plain.failures
    cert.save(tmp_path / "cert.json")
    assert sg.verify(tmp_path / "cert.json").agent is True
    assert sg.replay(tmp_path / "cert.json")
    written(linear(2 * BALANCE), path)  # the same actions from other weights
    assert sg.verify(tmp_path / "cert.json").agent is False


def test_the_hash_is_of_the_weights_wherever_they_are_stored(tmp_path):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = written(linear(), tmp_path / "a.onnx", **external)
    from_path = onnxruntime.InferenceSession(path)
    from_bytes = onnxruntime.InferenceSession(linear().SerializeToString())
    first = sha256(path)
    assert first == sha256(from_path) == sha256(from_bytes) != sha256(path, actions="logits")
    travelled = pickle.dumps(sg.load_policy(path))
    (tmp_path / "weights").write_bytes((-BALANCE).tobytes())
    assert sha256(path) != first
    (tmp_path / "weights").unlink()
    assert np.array_equal(acted(pickle.loads(travelled), STATES, VECTOR, TWO)[:, 0], STATES @ BALANCE[:, 1] > 0)
    with pytest.raises(DataError, match="file of weights"):
        sg.load_policy(path)


def test_a_session_whose_file_was_replaced_is_refused(tmp_path):
    session = onnxruntime.InferenceSession(written(linear(), tmp_path / "a.onnx"))
    written(linear(-BALANCE), tmp_path / "a.onnx")
    with pytest.raises(PolicyError, match="cannot be hashed"):
        sg.load_policy(session)


def test_a_function_that_calls_a_session_is_hashed_by_its_weights():
    def hashed(weights):
        session = onnxruntime.InferenceSession(linear(weights).SerializeToString())
        return sg.as_policy(lambda x: session.run(None, {"x": x})[0].argmax(1)).describe()["sha256"]

    assert hashed(BALANCE) == hashed(BALANCE) != hashed(2 * BALANCE)


@pytest.mark.parametrize(
    ("name", "space", "options"),
    [
        ("PPO", CHOICE, {}),
        ("PPO", spaces.Box(-0.3, 0.3, (1,)), {}),  # the action, the value and the log-probability are one number each
        ("PPO", spaces.MultiDiscrete([2, 3]), {}),
        ("PPO", spaces.MultiBinary(3), {}),
        ("DQN", CHOICE, {}),
        ("SAC", TORQUE, {"actions": "rescale"}),
    ],
)
def test_the_exports_of_sb3s_guide_act_as_predict(name, space, options, tmp_path):
    model = make(name, Noise(actions=space), steps=0)
    module = Deterministic(model.policy.actor if name == "SAC" else model.policy)
    expected = model.predict(STATES, deterministic=True)[0].reshape(len(STATES), -1)
    assert len(np.unique(expected)) > 1
    for agent in (exported(module, (4,), tmp_path / "a.onnx"), module):
        assert np.allclose(acted(sg.load_policy(agent, **options), STATES, VECTOR, space), expected, atol=1e-5)
        if options:
            with pytest.raises(PolicyError, match='actions="rescale"'):
                acted(sg.load_policy(agent), STATES, VECTOR, space)


def test_a_value_is_never_read_as_the_action_of_another_env(load, tmp_path):
    path = exported(Deterministic(make("PPO", Noise(actions=TORQUE), steps=0).policy), (4,), tmp_path / "ppo.onnx")
    nodes = [("MatMul", "x w", "a"), ("ReduceSum", "a axis", "b")]
    unnamed = graph(nodes, {"x": ("n", 4)}, ("a", "b"), w=BALANCE, axis=np.int64([1]))
    for policy in (sg.load_policy(path), load(unnamed)):
        with pytest.raises(PolicyError, match="output="):
            acted(policy, STATES, VECTOR, spaces.Box(-2, 2, (1,)))


def test_a_squashed_output_is_asked_about_only_where_the_bounds_differ(load):
    model = graph([("MatMul", "x w", "z"), ("Tanh", "z", "y")], {"x": ("n", 4)}, w=1e-4 * BALANCE[:, 1:])
    squashed = np.tanh(1e-4 * STATES @ BALANCE[:, 1:])
    assert np.allclose(acted(load(model), STATES, VECTOR, spaces.Box(-1, 1, (1,))), squashed, atol=1e-6)
    wide = spaces.Box(0, 4, (1,))
    with pytest.raises(PolicyError, match="actions=rescale"):
        acted(load(model), STATES, VECTOR, wide)
    assert np.allclose(acted(load(model, actions="rescale"), STATES, VECTOR, wide), 2 + 2 * squashed, atol=1e-6)


def test_what_is_done_to_an_unbounded_output(load):
    output = STATES @ BALANCE[:, 1:]
    for rule, expected in {None: output.clip(-2, 2), "raw": output, "tanh": 2 * np.tanh(output)}.items():
        actions = acted(load(linear(BALANCE[:, 1:]), actions=rule), STATES, VECTOR, spaces.Box(-2, 2, (1,)))
        assert np.allclose(actions, expected, atol=1e-5)


def test_two_outputs_that_fit_are_asked_about_and_the_answer_is_stored(command, tmp_path):
    model = graph([("MatMul", "x w", "b"), ("Neg", "b", "a")], {"x": ("n", 4)}, ("a", "b"), w=BALANCE)
    path = written(model, tmp_path / "two outputs.onnx")
    with pytest.raises(PolicyError, match="a and b could each"):
        sg.certify(path, "CartPole-v1", UPRIGHT, **RUN)
    cert = sg.certify(sg.load_policy(path, output="b"), "CartPole-v1", UPRIGHT, **RUN)
    assert cert.failures < sg.certify(sg.load_policy(path, output=0), "CartPole-v1", UPRIGHT, **RUN).failures
    command(*certify_command(cert)[1:], "--json", str(tmp_path / "cert.json"))
    assert json.loads((tmp_path / "cert.json").read_text())["failures"] == cert.failures
    verified = sg.verify(tmp_path / "cert.json", agent=path.rename(tmp_path / "moved.onnx"))
    assert verified and verified.agent


def test_logits_of_each_discrete_space(load):
    identity = linear(np.eye(4))
    assert np.array_equal(
        acted(load(identity), STATES, VECTOR, spaces.Discrete(4, start=5))[:, 0], 5 + STATES.argmax(1)
    )
    pairs = acted(load(identity), STATES, VECTOR, spaces.MultiDiscrete([2, 2]))
    assert np.array_equal(pairs, STATES[:, 1::2] > STATES[:, ::2])
    bits = spaces.MultiBinary(4)
    with pytest.raises(PolicyError, match="yes or no"):
        acted(load(identity), STATES, VECTOR, bits)
    assert np.array_equal(acted(load(identity, actions="logits"), STATES, VECTOR, bits), STATES > 0)
    chances = np.abs(STATES).clip(0, 1)
    assert np.array_equal(acted(load(identity, actions="probabilities"), chances, VECTOR, bits), chances > 0.5)
    with pytest.raises(PolicyError, match="not fit the action space"):
        acted(load(identity), STATES, VECTOR, CHOICE)
    with pytest.raises(PolicyError, match="NaN"):
        acted(load(linear(BALANCE * np.nan)), STATES, VECTOR, TWO)


def test_sampling_needs_to_be_told_that_outputs_are_logits(load):
    states = np.tile(np.float32([0, 0, np.log(3) / 2.5, 0]), (4000, 1))
    with pytest.raises(PolicyError, match="how to sample"):
        acted(load(linear(), deterministic=False), states, VECTOR, TWO)
    sampled = acted(load(linear(), deterministic=False, actions="logits"), states, VECTOR, TWO)
    assert sampled.mean() == pytest.approx(0.75, abs=0.025)


@pytest.mark.parametrize(
    ("nodes", "dtype", "mean", "deviation"),
    [
        ([("RandomNormalLike", "x", "y", {"mean": 1.0, "scale": 2.0, "seed": 1.0})], np.float32, 1, 2),
        ([("RandomUniform", "", "y", {"shape": [1, 1], "high": 6.0})], np.float32, 3, 3**0.5),
        ([("Bernoulli", "x", "y")], np.float32, 0.2, 0.4),
        ([("MatMul", "x w", "z"), ("Multinomial", "z", "y")], np.int32, 0.8, 0.4),
    ],
)
def test_random_operators_keep_their_law_and_follow_the_seed(load, nodes, dtype, mean, deviation):
    policy = load(graph(nodes, {"x": ("n", 1)}, output_dtype=dtype, w=np.float32([[0, 5 * np.log(4)]])))
    line = spaces.Box(-np.inf, np.inf, (1,))
    states = np.full((2000, 1), 0.2, np.float32)
    actions = acted(policy, states, line, line)
    assert (actions.mean(), actions.std()) == pytest.approx((mean, deviation), abs=0.08 * deviation)
    assert np.array_equal(actions[:50], acted(pickle.loads(pickle.dumps(policy)), states[:50], line, line))
    assert policy.describe()["deterministic"] is False


def test_dropout_in_training_mode_is_refused(load):
    with pytest.raises(PolicyError, match="eval"):
        load(graph([("Dropout", "x p on", "y")], {"x": ("n", 4)}, p=np.float32(0.5), on=True))


@pytest.mark.parametrize(
    "nodes",
    [
        [("DynamicQuantizeLinear", "x", "q scale zero"), ("DequantizeLinear", "q scale zero", "y")],
        [("ReduceMean", "x", "mean", {"axes": [0]}), ("Add", "x mean", "y")],
    ],
)
def test_the_rows_of_a_batch_never_mix(load, nodes):
    model = graph(nodes, {"x": ("n", 4)})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    alone = np.concatenate([session.run(None, {"x": state[None]})[0] for state in STATES])
    assert not np.array_equal(alone, session.run(None, {"x": STATES})[0])
    assert np.array_equal(acted(load(model, actions="raw"), STATES, VECTOR, VECTOR), alone)


def test_dict_observations_go_by_name_or_are_asked_about(load):
    space = spaces.Dict(goal=VECTOR, state=VECTOR)
    batch = {"goal": STATES, "state": STATES[::-1]}

    def difference(first, second, **options):
        model = graph([("Sub", f"{first} {second}", "y")], {first: ("n", 4), second: ("n", 4)})
        return acted(load(model, actions="raw", **options), batch, space, VECTOR)

    assert np.array_equal(difference("obs_state", "obs_goal"), STATES[::-1] - STATES)
    with pytest.raises(PolicyError, match="inputs="):
        difference("p", "q")
    assert np.array_equal(difference("p", "q", inputs={"p": "goal", "q": "state"}), STATES - STATES[::-1])


def test_integer_inputs(load):
    table = graph([("Gather", "w x", "y")], {"x": ("n",)}, dtype=np.int64, w=np.int64([2, 0, 1]))
    assert acted(load(table), np.arange(3), CHOICE, CHOICE).tolist() == [[2], [0], [1]]
    one_hot = linear(np.eye(3)[[2, 0, 1]], shape=("n", 3))
    assert acted(load(one_hot), np.arange(3), CHOICE, CHOICE).tolist() == [[2], [0], [1]]
    with pytest.raises(PolicyError, match="cannot hold"):
        acted(load(linear(dtype=np.int64)), STATES, VECTOR, TWO)


def test_images_are_turned_as_sb3_turns_them(tmp_path):
    model = make("PPO", Noise(IMAGE, TORQUE), "CnnPolicy", steps=0)
    images = np.random.default_rng(0).integers(256, size=(5, *IMAGE.shape), dtype=np.uint8)
    module = Deterministic(model.policy)
    for agent in (exported(module, model.observation_space.shape, tmp_path / "a.onnx"), module):
        actions = acted(sg.load_policy(agent), images, IMAGE, TORQUE)
        assert np.allclose(actions, model.predict(images, deterministic=True)[0], atol=1e-5)


def test_statistics_beside_an_export_are_asked_about(load, tmp_path):
    statistics = {"mean": np.full(4, 0.5), "var": np.full(4, 4.0)}
    (tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(statistics))
    with pytest.raises(PolicyError, match="vecnormalize=False"):
        load(linear(np.eye(4)))
    normalized = load(linear(np.eye(4)), vecnormalize=tmp_path / "vecnormalize.pkl")
    raw = load(linear(np.eye(4)), vecnormalize=False)
    assert np.allclose(acted(normalized, STATES, VECTOR, VECTOR), (STATES - 0.5) / 2, atol=1e-6)
    assert normalized.describe()["sha256"] != raw.describe()["sha256"]


def test_a_frame_stack_begins_with_zeros(load):
    policy = load(linear(np.eye(8)[:, :4] + 2 * np.eye(8)[:, 4:], shape=(1, 8)), frame_stack=2, actions="raw")
    log = sg.collect(Noise(actions=VECTOR), policy, 3)
    assert np.allclose(log.actions, 2 * log.states + np.vstack([np.zeros(4), log.states[:2]]), atol=1e-5)


def test_bad_files_and_options(load, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(linear().SerializeToString()[:40])
    with pytest.raises(DataError, match="Export or copy it again"):
        sg.load_policy(tmp_path / "cut.onnx")
    with pytest.raises(ArgumentError, match="rescale"):
        load(linear(), actions="unscale")
    with pytest.raises(PolicyError, match="no output 3"):
        acted(load(linear(), output=3), STATES, VECTOR, TWO)
    with pytest.raises(PolicyError, match=r"shape \(3,\)"):
        sg.certify(load(linear()), "Pendulum-v1", UPRIGHT, **RUN)
    with pytest.raises(ArgumentError, match="does not apply"):
        sg.as_policy(len, actions="clip")
