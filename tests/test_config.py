from copy import deepcopy

import pytest
import yaml

from knot import KnotError, LabelingConfig, TrainConfig, compose_config
from knot.config import validate_config
from knot.evaluation.config_merge import merge_evaluation_config
from knot.runtime.storage import flatten_mapping, get_package_directory

SERVER = {"kind": "server", "model": "m", "style": "short", "prompt": "{question}{context}"}


def create_training(teacher=None, **sections):
    config = validate_config(TrainConfig, sections).model_dump()
    return {"config": config, "teacher": teacher}


def dump_options(config):
    return config.model_dump(exclude={"data": {"columns"}})


def test_hydra_and_python_have_equal_defaults():
    assert dump_options(compose_config()) == dump_options(TrainConfig())
    squad = TrainConfig(seed=3, data={"name": "squad", "benchmarks": ["squad"]})
    assert dump_options(compose_config("data=squad", "seed=3")) == dump_options(squad)
    assert (squad.data.size.train, squad.data.seed, squad.candidates.context) == (500, 3, 12)
    assert (
        compose_config("teacher=function").teacher
        == TrainConfig(teacher={"kind": "function"}).teacher
    )


@pytest.mark.parametrize("name", ["model/default", "model/adapt", "encoder/minilm", "encoder/qwen"])
def test_config_group_repeats_no_default(name):
    values = yaml.safe_load((get_package_directory("conf") / f"{name}.yaml").read_text()) or {}
    defaults = flatten_mapping(TrainConfig().model_dump()[name.split("/")[0]])
    assert not flatten_mapping(values).items() & {
        (k, v) for k, v in defaults.items() if not isinstance(v, list)
    }


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ({"base_url": "x"}, "base_url needs teacher=server"),
        ({"kind": "function", "prompt": "x"}, "prompt needs teacher=local or teacher=server"),
        ({"kind": "server", "retries": -1}, "teacher.retries: Input should be greater"),
        ({"kind": "remote"}, "kind must be one of local, server, function"),
    ],
)
def test_teacher_config_is_validated_by_kind(teacher, message):
    with pytest.raises(KnotError, match=message):
        validate_config(LabelingConfig, {"teacher": teacher})


def test_overrides_take_precedence_over_checkpoint_and_defaults():
    training = create_training(labels={"subsets": 5, "repeats": 7, "relabel": True})
    labels = merge_evaluation_config(training, {"labels": {"repeats": 50}}).config.labels
    assert (labels.subsets, labels.repeats, labels.relabel) == (5, 50, False)


@pytest.mark.parametrize(
    ("url", "is_inherited"),
    [
        ("http://127.0.0.1:8000/v1", True),
        ("http://localhost:8000/v1", True),
        ("https://api.example.com/v1", False),
        ("http://localhost.example.com/v1", False),
        ("http://localhost@example.com/v1", False),
    ],
)
def test_stored_url_is_inherited_only_if_loopback(url, is_inherited):
    training = create_training(SERVER | {"base_url": url})
    merged = merge_evaluation_config(training, {})
    assert merged.config.teacher.base_url == (url if is_inherited else None)
    assert is_inherited or "teacher.base_url=" in merged.teacher_problem
    named = merge_evaluation_config(training, {"teacher": {"base_url": url}})
    assert (named.config.teacher.base_url, named.teacher_problem) == (url, None)
    assert named.config.teacher.prompt == SERVER["prompt"]


def test_code_key_names_and_files_are_never_inherited():
    training = create_training(SERVER | {"api_key_env": "HOME", "prompt_file": "secret.txt"})
    training["config"]["data"]["loader"] = {"_target_": "os.getcwd"}
    training["config"]["baselines"] = [{"_target_": "os.getcwd"}]
    original = deepcopy(training)
    config = merge_evaluation_config(training, {}).config
    assert (config.teacher.api_key_env, config.teacher.prompt_file) == (None, None)
    assert config.data.loader is None and config.baselines == TrainConfig().baselines
    assert training == original
    function = create_training({"kind": "function", "function": "os:getcwd"})
    assert merge_evaluation_config(function, {}).config.teacher.function is None


def test_new_benchmark_keeps_candidate_options_of_run():
    training = create_training(data={"benchmarks": ["squad"]}, candidates={"context": 3})
    hotpotqa = merge_evaluation_config(training, {"data": {"benchmarks": ["hotpotqa"]}}).config
    user_file = merge_evaluation_config(training, {"data": {"path": "a.jsonl"}}).config
    assert (hotpotqa.candidates.context, hotpotqa.data.size.test) == (3, 500)
    assert (user_file.candidates.context, user_file.data.size.test) == (None, None)
