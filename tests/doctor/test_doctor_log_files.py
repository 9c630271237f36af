"""A log means the same however it was collected."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from doctor_logs import VLLM_CACHE_ALLOCATED, VLLM_READY, oom, vllm, vllm_stats
from kvgate._doctor.logs import reading

LOG = "\n".join([vllm(), VLLM_CACHE_ALLOCATED, oom("compile_or_warm_up_model capture_model"), ""])
#: Its diagnosis needs lines to end where the engine ended them.
LOG_OF_TWO_LINE_ERROR = (
    Path(__file__).parent / "data/model_written/vllm_context_above_model_limit.log"
).read_text()


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines()).encode()


def docker_json(line):
    return json.dumps({"log": f"\x1b[36m{line}\n", "stream": "stderr"})


def python_json(log):
    """As a JSON formatter writes it, with the whole traceback in one record."""
    head, start, traceback = log.partition("Traceback")
    records = [{"levelname": "INFO", "message": line} for line in head.splitlines()]
    records.append({"levelname": "WARNING", "message": "A tactic failed: CUDA error: out of memory"})
    records.append({"levelname": "ERROR", "message": "It failed.", "exc_info": start + traceback})
    return "".join(json.dumps(record) + "\n" for record in records)


FORMS = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr": lambda log: log.replace("\n", "\r").encode(),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "stray-bytes": lambda log: b"\xff\xfe\x80" + log.encode(),
    "blank-lines": each_line(lambda line: line + "\n"),
    "colour": each_line(
        lambda line: "\x1b[1;36m(Worker pid=7)\x1b[0;0m " + line.replace(" in ", " in \x1b[35m")
    ),
    "cursor": each_line(lambda line: f"\x1b[2K{line}\x1b[K"),
    "syslog": each_line(lambda line: f"Mar 3 host vllm: #033[1;36m(Worker pid=7)#033[0;0m {line}#033[0m"),
    "ranks": each_line(lambda line: f"[rank0]: {line}\n[rank1]: {line}"),
    "ray": each_line(lambda line: f"\x1b[36m(RayWorkerWrapper pid=9, ip=10.0.0.2)\x1b[0m {line}"),
    "compose": each_line(lambda line: f"engine-1  | {line}"),
    "kubectl": each_line(lambda line: f"[pod/llm-7d9f/engine] 2026-03-02T10:00:00.123456789Z {line}"),
    "containerd": each_line(lambda line: f"2026-03-02T10:00:00.123456789+01:00 stderr F {line}"),
    "docker-json": each_line(docker_json),
    "kubectl-json": each_line(lambda line: "2026-03-02T10:00:00Z " + json.dumps({"message": line})),
    "journald-json": each_line(lambda line: json.dumps({"MESSAGE": list(f"\x1b[36m{line}".encode())})),
    "python-json": lambda log: python_json(log).encode(),
    "python-json-in-docker-json": lambda log: each_line(docker_json)(python_json(log)),
}


@pytest.mark.parametrize(
    ("log", "problem"),
    [
        pytest.param(LOG, ("cuda_graphs", "startup"), id="graphs"),
        pytest.param(LOG_OF_TWO_LINE_ERROR, ("other", "startup"), id="two-lines"),
    ],
)
@pytest.mark.parametrize("wrap", FORMS.values(), ids=FORMS)
def test_the_wrapping_changes_nothing(read_log, wrap, log, problem):
    plain, wrapped = read_log(log.encode()), read_log(wrap(log))
    assert wrapped.problems == [problem]
    assert (wrapped.profile["engines"], wrapped.flags) == (plain.profile["engines"], plain.flags)
    assert wrapped.quotes == plain.quotes
    assert "\x1b" not in wrapped.raw


@pytest.mark.parametrize("form", ["crlf", "docker-json"])
def test_a_models_path_may_have_spaces(read_log, form):
    path = "/data/My Models/llm (copy)"
    (engine,) = read_log(FORMS[form](LOG.replace("acme/llm", path))).profile["engines"]
    assert engine["model"] == path


def test_a_line_number_counts_the_files_lines_and_not_those_inside_a_record(read_log):
    log = python_json(LOG)
    assert f"Line {len(log.splitlines())}: torch.OutOfMemoryError" in read_log(log.encode()).text


@pytest.mark.parametrize("name", ["sglang_state_pool_full", "vllm_vision_encoder_oom", "vllm_wake_up_oom"])
def test_a_log_without_its_head_gives_the_same_cause(read_log, name):
    log = (Path(__file__).parent / f"data/model_written/{name}.log").read_bytes()
    whole, tail = read_log(log), read_log(log[log.index(b"Traceback") + 4 :])
    assert (tail.headline, tail.problems, tail.quotes) == (whole.headline, whole.problems, whole.quotes)


def test_a_reason_is_found_across_the_end_of_a_chunk(read_log):
    heading = LOG_OF_TWO_LINE_ERROR.index("1 validation error")
    filler = "x" * (reading._CHUNK_BYTES - heading - 1) + "\n"
    assert read_log((filler + LOG_OF_TWO_LINE_ERROR).encode()).flags == ["--max-model-len 512"]


def test_a_crash_in_the_middle_of_a_large_log_is_found_with_its_line(read_log):
    filler = [vllm_stats()] * 15_000
    before = "\n".join([vllm(), VLLM_READY, *filler, "x" * 3_000_000, oom("execute_model")])
    result = read_log(before, *filler)
    assert result.problems == [("activations", "serving")]
    assert f"Line {len(before.splitlines()):,}: torch.OutOfMemoryError" in result.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "nothing that vLLM or SGLang logs"),
        (b"GET / 200\n", "nothing that"),
        (b"\x1f\x8b\x08", "cannot read"),
    ],
)
def test_a_file_that_is_no_engines_log_is_not_called_healthy(read_log, content, message):
    result = read_log(content)
    assert result.status == 2
    assert message in result.text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("fault", "headline"), [("weights", "the weights do not fit"), ("graphs", "CUDA graphs")]
)
def test_a_simulated_replica_that_cannot_start_is_diagnosed_from_its_log(read_log, engine, fault, headline):
    command = [sys.executable, "-m", "kvgate", "sim", "--port", "0", "--engine", engine, "--fault", fault]
    died = subprocess.run(command, capture_output=True, timeout=60, check=False)
    result = read_log(died.stderr)
    assert died.returncode != 0
    assert headline in result.headline
    assert result.profile["engines"][0]["engine"] == engine


def test_a_character_that_the_terminal_lacks_is_escaped(read_log, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    read_log(vllm(), "OSError: no such folder: /home/zo\u00eb")
    assert rb"/home/zo\xeb" in terminal.buffer.getvalue()


def test_a_log_can_be_piped_in():
    command = [sys.executable, "-m", "kvgate", "doctor", "--log", "-"]
    done = subprocess.run(command, input=LOG, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "memory for CUDA graphs ran out" in done.stdout
