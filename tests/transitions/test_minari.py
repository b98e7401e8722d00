import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from minari.data_collector import EpisodeBuffer

from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.transitions import LogWarning, Transitions
from tests.oracles.logs import assert_same, logs

pytestmark = pytest.mark.filterwarnings("ignore:.*None:UserWarning")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def episode(observations, steps, **parts):
    ends = {"terminations": [False] * (steps - 1) + [True], "truncations": [False] * steps}
    states = [np.array([value], np.float32) for value in observations]
    return EpisodeBuffer(observations=states, actions=[1] * steps, rewards=[0.5] * steps, **ends, **parts)


def create(*episodes):
    forms = {"observation_space": spaces.Box(-99, 99, (1,)), "action_space": spaces.Discrete(2)}
    return minari.create_dataset_from_buffers("walk/test-v0", list(episodes), **forms)


def test_folder_id_and_object(root):
    dataset = create(episode([0, 1, 2], 2, infos={"cost": [9, 0, 3]}), episode([7, 8], 1, infos={"a": {"b": [4]}}))
    info = {"cost": [0, 3, np.nan], "a/b": [np.nan, np.nan, 4]}
    columns = {"rewards": [0.5] * 3, "terminated": [0, 1, 1], "episode": [0, 0, 1], "info": info}
    folder = root / "walk" / "test-v0"
    for source in dataset, "walk/test-v0", folder, folder / "data", folder / "data" / "main_data.hdf5":
        assert_same(Transitions.load(source), Transitions([0, 1, 7], [1, 1, 1], [1, 2, 8], **columns))
    assert Transitions.load(dataset.filter_episodes(lambda episode: episode.id == 1)).states.tolist() == [[7]]


def test_an_episode_without_its_final_observation_is_named():
    with pytest.raises(DataError, match=r"Episode 1 .* has 2 observations for 2 steps"):
        Transitions.load(create(episode([0, 1], 1), episode([0, 1], 2)))


def test_no_environment_is_made_from_the_metadata_unless_trusted(root):
    create(episode([0, 1], 1))
    path = root / "walk/test-v0/data/metadata.json"
    metadata = json.loads(path.read_text()) | {"env_spec": gym.spec("CartPole-v1").to_json()}
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(DataError, match="trust=True"):
        Transitions.load("walk/test-v0")
    assert len(Transitions.load("walk/test-v0", trust=True)) == 1


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_a_damaged_or_missing_dataset(root, name):
    create(episode([0, 1], 1))
    path = root / "walk/test-v0/data" / name
    path.write_bytes(path.read_bytes()[:100])
    for source, message in ("walk/test-v0", "Copy or create"), ("walk/none-v0", "download"), (root, "not a Minari"):
        with pytest.raises(DataError, match=message):
            Transitions.load(source)


@settings(max_examples=20)
@given(logs())
def test_round_trip(tmp_path_factory, log):
    folder = tmp_path_factory.mktemp("minari")
    log.to_minari("log-v0", root=folder)
    found = Transitions.load(folder / "log-v0")
    assert_same(found, log)
    assert found.layout == log.layout


def test_minari_reads_an_export_with_structured_spaces():
    pair = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
    space = spaces.Dict({"image": spaces.Box(0, 255, (32, 32, 3), np.uint8), "pair": pair}, seed=0)
    values = [space.sample() for _ in range(3)]
    layouts = {"layout": space, "action_layout": spaces.MultiDiscrete([2, 3])}
    layouts = {name: Layout.decode(Layout.of(part).encode()) for name, part in layouts.items()}
    states = layouts["layout"].stack(values)
    log = Transitions(states[:-1], [[0, 2], [1, 1]], states[1:], terminated=[0, 1], episode=[0, 0], **layouts)
    log.to_minari("team/log-v0")
    assert "team/log-v0" in minari.list_local_datasets()
    dataset = minari.load_dataset("team/log-v0")
    assert (dataset.observation_space, dataset.total_steps) == (space, 2)
    np.testing.assert_array_equal(dataset[0].observations["image"], [value["image"] for value in values])
    assert_same(Transitions.load(dataset), log)


def test_an_export_never_joins_steps_that_do_not_follow_each_other():
    dataset = Transitions([0.0, 1, 5], [1, 1, 1], [1.0, 2, 6]).to_minari("log-v0")
    assert [episode.observations.ravel().tolist() for episode in dataset] == [[0, 1, 2], [5, 6]]
    assert Transitions.load(dataset).partial == (1,)


def test_an_export_replaces_nothing_and_leaves_nothing_when_it_fails(root, monkeypatch):
    log = Transitions([0.0], [1], [1.0])
    log.to_minari("log-v0")
    with pytest.raises(DataError, match="already exists"):
        log.to_minari("log-v0")
    with pytest.raises(ArgumentError):
        log.to_minari("../log-v0")
    monkeypatch.setattr("h5py.Group.create_dataset", None)
    with pytest.raises(DataError, match="Nothing was written"):
        log.to_minari("log-v1")
    assert [path.name for path in root.iterdir()] == ["log-v0"]


def test_text_is_left_out_and_named():
    inner = spaces.Tuple([spaces.Text(9), spaces.Discrete(5)])
    space = spaces.Dict(heading=spaces.Discrete(4), mission=spaces.Text(9), pair=inner)
    observations = {"heading": np.array([0, 3]), "mission": ["go", "go"], "pair": (["a", "b"], np.array([4, 2]))}
    steps = EpisodeBuffer(
        observations=observations, actions=[1], rewards=[0.0], terminations=[True], truncations=[False]
    )
    forms = {"observation_space": space, "action_space": spaces.Discrete(2)}
    dataset = minari.create_dataset_from_buffers("grid/text-v0", [steps], **forms)
    with pytest.warns(LogWarning, match=r"observations\['mission'\], observations\['pair'\]\[0\]"):
        log = Transitions.load(dataset)
        assert Transitions.load(dataset, states="heading").next_states.tolist() == [[3]]
    assert (log.states.tolist(), log.next_states.tolist()) == ([[0, 4]], [[3, 2]])
    assert Transitions.load(log.to_minari("grid/numbers-v0")).next_states.tolist() == [[3, 2]]


def test_info_without_the_resets_entry_may_be_from_before_each_step():
    infos = {"early": [9, 8, 7], "late": [8, 7, 2], "whole": [0, 9, 8, 7]}
    with pytest.warns(LogWarning, match="The info 'early' was"):
        log = Transitions.load(create(episode([9, 8, 7, 2], 3, infos=infos)))
    np.testing.assert_equal(log.info, {"early": [8, 7, 2], "late": [8, 7, 2], "whole": [9, 8, 7]})
