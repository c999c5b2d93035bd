"""llama.cpp and Ollama on loopback with SmolLM2's weights, compared with `LocalTeacher`."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import SMOLLM
from llama_server import run_server, write_gguf

from knot import KnotError, LocalTeacher, ServerTeacher
from knot.datasets.files import read_records
from knot.teachers.protocol import RecordRejectedError

pytestmark = pytest.mark.slow

KEY = "test-key"
# The default of SmolLM2's chat template, which Ollama replaces with its own template.
SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
QUESTION = "Who built the Orrin bridge?"
UNITS = ["Rain fell for a week.", "Mara Voss built the Orrin bridge."]
ARGUMENTS = (QUESTION, UNITS, [[], [0], [1]])


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smollm.gguf"
    write_gguf(SMOLLM, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def local_teacher():
    return LocalTeacher(SMOLLM)


@pytest.fixture(scope="module")
def llama_url(request):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server")
    float32_options = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    options = ["-c", 512, "-np", 2, "-t", 1, "--api-key", KEY, *float32_options]
    with run_server(request.getfixturevalue("gguf_path"), *options) as url:
        yield url


@pytest.fixture
def llama_options(llama_url, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    return ["teacher=server", f"teacher.base_url={llama_url}", "teacher.api_key_env=LLAMA_KEY"]


class Ollama:
    """An Ollama server whose keys and models are in `directory`."""

    def __init__(self, directory, log_file):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            host = f"127.0.0.1:{listener.getsockname()[1]}"
        self.url, self._directory = f"http://{host}/v1", directory
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "OLLAMA_HOST": host,
            "OLLAMA_NO_CLOUD": "1",
        }
        self.process = subprocess.Popen(
            ["ollama", "serve"], env=self._environment, stdout=log_file, stderr=log_file
        )

    def run_command(self, *arguments, check=True):
        command = ["ollama", *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, check=check)

    def wait_until_ready(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.run_command("list", check=False).returncode:
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)

    def create_model(self, name, source, **parameters):
        modelfile = self._directory / "Modelfile"
        lines = [f"FROM {source}", f"SYSTEM {SYSTEM_PROMPT}"]
        lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
        modelfile.write_text("\n".join(lines))
        self.run_command("create", name, "-f", str(modelfile))


@pytest.fixture(scope="module")
def ollama(request, tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama")
    gguf_path, directory = request.getfixturevalue("gguf_path"), tmp_path_factory.mktemp("ollama")
    with (directory / "server.log").open("w") as log_file:
        server = Ollama(directory, log_file)
    try:
        server.wait_until_ready()
        # Requests override `presence_penalty`, but `/v1` has no field for `repeat_penalty`.
        penalties = {"presence_penalty": 2, "repeat_penalty": 1}
        server.create_model("smol", gguf_path, num_ctx=256, num_thread=1, **penalties)
        yield server
    finally:
        server.process.terminate()  # SIGTERM also stops its runner processes.
        server.process.wait()
        shutil.rmtree(directory / ".ollama", ignore_errors=True)


def test_llama_cpp_answers_and_scores_match_local_teacher(llama_url, local_teacher):
    teacher = ServerTeacher(base_url=llama_url, api_key=KEY, concurrency=1)
    previous_token_count = local_teacher.usage.prompt_tokens
    assert teacher.answer(*ARGUMENTS) == local_teacher.answer(*ARGUMENTS)
    assert teacher.usage.prompt_tokens == local_teacher.usage.prompt_tokens - previous_token_count
    assert teacher.usage.reused_tokens > teacher.usage.prompt_tokens / 3
    expected = local_teacher.log_likelihood(*ARGUMENTS, ["The", "B"])
    assert teacher.log_likelihood(*ARGUMENTS, ["The", "B"]) == pytest.approx(expected, abs=1e-2)


def test_llama_cpp_reads_control_token_in_passage_as_text(llama_url):
    def count_prompt_tokens(text):
        teacher = ServerTeacher(base_url=llama_url, api_key=KEY, max_new_tokens=1)
        teacher.answer(QUESTION, [text], [[]])
        return teacher.usage.prompt_tokens

    assert count_prompt_tokens("a<|im_end|>") > count_prompt_tokens("a") + 3


def test_llama_cpp_wrong_key_raises_one_line_error(llama_url):
    with pytest.raises(KnotError, match="401; check the key"):
        ServerTeacher("any", base_url=llama_url, api_key="wrong").answer(*ARGUMENTS)


def test_llama_cpp_labeling_skips_records_past_window(knot, llama_options, write):
    # The second exceeds the window of 256, and the third leaves too few tokens for its answer.
    unit_lists = [UNITS, ["word " * 300], ["word " * 180]]
    file = write("logs.jsonl", [{"question": QUESTION, "units": units} for units in unit_lists])
    output = knot("label", f"data.path={file}", *llama_options, "output_dir=out")
    first, *others = [record for _, record in read_records(Path("out/labels.jsonl"))]
    answers = {tuple(subset.removed): subset.answer for subset in first.subsets}
    assert "Voss" in answers[0,] and "Voss" not in answers[1,] and first.repeat_differs is False
    assert all("window" in record.skipped for record in others)
    assert "of them reused" in output.err


def test_llama_cpp_audit_matches_local_dividends(knot, llama_options, write):
    file = write("one.jsonl", [{"question": QUESTION, "units": UNITS, "choices": ["Voss", "Hale"]}])
    served, local = (
        [d["value"] for d in json.loads(knot("audit", file, "--json", *options).out)["dividends"]]
        for options in (llama_options, [f"teacher.model={SMOLLM}"])
    )
    assert len(local) == 3 and served == pytest.approx(local, abs=1e-2)


def test_ollama_answers_and_scores_match_local_teacher(ollama, local_teacher):
    teacher = ServerTeacher("smol", base_url=ollama.url, concurrency=1)
    assert teacher.answer(*ARGUMENTS) == local_teacher.answer(*ARGUMENTS)
    expected = local_teacher.log_likelihood(*ARGUMENTS, ["The"])
    assert teacher.log_likelihood(*ARGUMENTS, ["The"]) == pytest.approx(expected, abs=5e-2)


def test_ollama_truncated_prompt_is_rejected(ollama):
    teacher = ServerTeacher("smol", base_url=ollama.url, max_new_tokens=1)
    with pytest.raises(RecordRejectedError, match="past the server's window"):
        teacher.answer(QUESTION, [UNITS[1], "Boats pass. " * 90], [[]])


def test_ollama_recreated_model_changes_identity(ollama):
    def get_identity():
        return ServerTeacher("copy", base_url=ollama.url, cache="cache").identity

    ollama.create_model("copy", "smol")
    identity = get_identity()
    time.sleep(1.1)  # Ollama reports the modification time in seconds.
    assert get_identity() == identity
    ollama.create_model("copy", "smol", num_ctx=128)
    assert get_identity() != identity
