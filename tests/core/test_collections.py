"""Collections, their reductions and their file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import ReductionConfig, SaveConfig, SaveConfigMode, modes
from smdebug_lite.core.collection import Collection, CollectionManager
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError

OPS = st.lists(st.sampled_from(["min", "max", "mean", "std", "variance", "sum", "prod"]))
NORMS = st.lists(st.sampled_from(["l1", "l2"]))
REDUCTIONS = st.builds(ReductionConfig, OPS, OPS, NORMS, NORMS, st.booleans(), st.booleans())
COLLECTIONS = st.builds(
    Collection,
    st.text(min_size=1),
    st.lists(st.sampled_from(["a{1,2}", "^b", ".*"])),
    st.sets(st.text()),
    st.none() | REDUCTIONS,
    st.none() | st.builds(SaveConfig, save_interval=st.integers(1, 9)),
    st.booleans(),
)


@given(REDUCTIONS)
def test_reductions_survive_json(config):
    assert vars(ReductionConfig.from_json(config.to_json())) == vars(config)


def test_reductions_are_spelt_as_smdebug_spells_them():
    config = ReductionConfig(["MAX"], ["mean"], "l2", ["l1"], save_raw_tensor="true")
    assert config.to_json_dict() == {
        "save_raw_tensor": True,
        "reductions": "max,l2_norm,abs_mean,abs_l1_norm",
        "save_shape": False,
    }
    assert config.operations() == [("max", False), ("l2", False), ("mean", True), ("l1", True)]


def test_an_unknown_reduction_gets_the_closest():
    with pytest.raises(SMDebugValueError, match=r"'varience' in reductions\. Closest: 'variance'"):
        ReductionConfig(["varience"])
    with pytest.raises(SMDebugValueError, match="Choose from l1, l2"):
        ReductionConfig(norms=["max"])
    with pytest.raises(SMDebugValueError, match="Closest: 'l2_norm'"):
        ReductionConfig.from_dict({"reductions": "max,l2norm"})


@given(st.lists(COLLECTIONS, max_size=3), st.integers(1, 9))
def test_the_file_round_trip(tmp_path_factory, collections, num_workers):
    manager = CollectionManager({collection.name: collection for collection in collections})
    manager.set_num_workers(num_workers)
    folder = tmp_path_factory.getbasetemp() / "round_trip"
    manager.export(folder, "w_collections.json")
    again = CollectionManager.load(folder / "collections/000000000/w_collections.json")
    assert again == manager and again.get_num_workers() == num_workers
    for name, collection in manager.collections.items():
        assert vars(again.get(name, create=False)) == vars(collection)


@pytest.mark.parametrize("name", ["pytorch_reductions", "keras_fit", "session_hook"])
def test_smdebugs_file_is_written_back_the_same(smdebug_run, name):
    path = smdebug_run(name) / "collections/000000000/worker_0_collections.json"
    assert json.loads(CollectionManager.load(path).to_json()) == json.loads(path.read_text())


def test_members():
    collection = Collection("c", "^fc", ["a.b"])
    collection.include(["bias$", "^fc"])
    collection.add_tensor_name("x")
    collection.remove_tensor_name("x")
    names = ["fc1", "xfc", "a.b", "aXb", "x", "x.bias"]
    assert list(filter(collection.matches, names)) == ["fc1", "a.b", "x.bias"]
    assert collection.include_regex == ["^fc", "bias$"]
    assert not collection.is_empty() and Collection("c").is_empty()


def test_attributes_are_checked_when_set():
    collection = Collection("c")
    collection.tensor_names = ["a", "a"]
    collection.save_config = {modes.TRAIN: SaveConfigMode(3)}
    assert collection.tensor_names == {"a"}
    assert collection.save_config.should_save_step(modes.TRAIN, 3)
    with pytest.raises(SMDebugValueError, match="not a regular expression"):
        collection.include_regex = "*"
    with pytest.raises(SMDebugTypeError, match="must be a ReductionConfig"):
        collection.reduction_config = ["mean"]


def test_manager():
    manager = CollectionManager()
    manager.get("weights").include("w")
    manager.add("weights")
    assert manager.get("weights").include_regex == ["w"]
    manager.add(Collection("weights", "x"))
    assert manager.get("weights").include_regex == ["x"]
    assert manager != CollectionManager()
    with pytest.raises(SMDebugValueError, match="Closest: 'weights'"):
        manager.get("weight", create=False)


@pytest.mark.parametrize("kind", [CollectionManager, Collection, SaveConfig, ReductionConfig])
def test_json_of_something_else_raises_our_error(kind):
    for text in ("", "3", '["a"]', "[" * 10**5, b"\xff"):
        with pytest.raises(SMDebugValueError, match=f"not the JSON of a {kind.__name__}"):
            kind.from_json(text)
