"""`dtype=auto` on CPUs with and without bfloat16, which the tests simulate."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from conftest import build_tiny_model

from knot import FunctionTeacher, LocalTeacher, audit_record, label_records
from knot.runtime import hub
from knot.runtime.hub import PretrainedModel, has_native_bfloat16
from knot.runtime.run_directory import RunContext

RECORD = {"question": "Who?", "units": ["Voss.", "Fog."], "response": "Voss"}
CONFIG = {"labels": {"kind": "likelihood", "entailment": None}}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        build_tiny_model("llama", 384).to(getattr(torch, dtype)).save_pretrained(root / dtype)
        tf.ByT5Tokenizer().save_pretrained(root / dtype)
    return root


@pytest.fixture
def set_cpu(monkeypatch):
    monkeypatch.setattr(hub, "has_native_bfloat16", has_native_bfloat16)

    def set_capabilities(*names):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(names, True))

    return set_capabilities


@pytest.mark.parametrize(
    ("capability", "checkpoint", "dtype", "expected"),
    [
        ("avx512_bf16", "bfloat16", "auto", "bfloat16"),
        ("amx_bf16", "bfloat16", "auto", "bfloat16"),
        ("avx512_f", "bfloat16", "auto", "float32"),
        ("avx512_bf16", "float32", "auto", "float32"),
        ("avx512_bf16", "bfloat16", "float32", "float32"),
    ],
)
def test_teacher_uses_bfloat16_only_if_cpu_and_checkpoint_have_it(
    capability, checkpoint, dtype, expected, checkpoints, set_cpu
):
    set_cpu(capability)
    teacher = LocalTeacher(checkpoints / checkpoint, dtype=dtype)
    assert teacher.identity["dtype"] == expected
    assert teacher._model.dtype == getattr(torch, expected)
    assert PretrainedModel(checkpoints / checkpoint).dtype == "float32"  # As used by encoders.


@pytest.mark.parametrize("output_dir", ["run", None])
@pytest.mark.parametrize(("first_cpu", "second_cpu"), [("avx2", "amx_bf16"), ("amx_bf16", "avx2")])
def test_interrupted_run_resumes_in_its_stored_dtype_from_the_cache(
    first_cpu, second_cpu, output_dir, checkpoints, set_cpu
):
    def run_labeling(cpu):
        set_cpu(cpu)
        teacher = LocalTeacher(checkpoints / "bfloat16", cache="cache")
        options = {"output_dir": output_dir, "config": CONFIG, "context": RunContext()}
        return teacher, label_records([RECORD], teacher, **options).path

    first_teacher, path = run_labeling(first_cpu)
    expected = path.read_text()
    path.unlink()
    teacher, resumed_path = run_labeling(second_cpu)
    assert (resumed_path, path.read_text()) == (path, expected)
    assert (teacher.calls, teacher.cached) == (0, first_teacher.calls)
    shutil.rmtree(path.parent)
    assert run_labeling(second_cpu)[0].identity["dtype"] != first_teacher.identity["dtype"]


def test_new_job_of_a_sweep_uses_the_dtype_of_its_other_jobs(checkpoints, set_cpu):
    teacher_config = {"teacher": {"model": str(checkpoints / "bfloat16")}}
    for cpu, question in (("avx2", "Who?"), ("amx_bf16", "What?")):
        set_cpu(cpu)
        options = {"config": CONFIG | teacher_config, "context": RunContext(sweep_name="sweep")}
        [record] = label_records([RECORD | {"question": question}], output_dir="sweep", **options)
        assert record.teacher["dtype"] == "float32"
    assert len(list(Path("sweep").glob("*/labels.jsonl"))) == 2


def test_run_with_a_judge_resumes_in_the_stored_dtype_of_the_judge(checkpoints, set_cpu):
    teacher = FunctionTeacher(lambda *_: "Voss", name="constant", revision="1")
    config = {"judge": {"model": str(checkpoints / "bfloat16")}}
    for cpu in ("avx2", "amx_bf16"):
        set_cpu(cpu)
        label_records([RECORD], teacher, output_dir="run", config=config)
        assert '"dtype": "float32"' in Path("run/.knot-run.json").read_text()


def test_audit_uses_float32_unless_the_dtype_is_explicit(checkpoints, set_cpu):
    set_cpu("amx_bf16")
    record, results = RECORD | {"choices": ["Voss", "Hale"]}, {}
    for dtype in ("auto", "float32", "bfloat16"):
        teacher = LocalTeacher(checkpoints / "bfloat16", dtype=dtype)
        teacher.log_likelihood("Who?", [], [[]], ["A"])  # Loads the model.
        results[dtype] = audit_record(record, teacher).to_dict()
    assert results["auto"] == results["float32"] != results["bfloat16"]
    assert results["auto"]["dividends"]
