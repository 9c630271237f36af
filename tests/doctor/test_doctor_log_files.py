"""A log means the same however it was collected."""

import gzip
import json
import subprocess
import sys

import pytest
from doctor_logs import VLLM_CACHE_ALLOCATED, VLLM_READY, oom, vllm, vllm_stats

LOG = "\n".join([vllm(), VLLM_CACHE_ALLOCATED, oom("compile_or_warm_up_model capture_model"), ""])


def each_line(change):
    return "".join(change(line) + "\n" for line in LOG.splitlines()).encode()


FORMS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "utf-16": LOG.encode("utf-16"),
    "gzip": gzip.compress(LOG.encode()),
    "stray-bytes": b"\xff\xfe\x80" + LOG.encode(),
    "colour": each_line(
        lambda line: "\x1b[1;36m(Worker pid=7)\x1b[0;0m " + line.replace(" in ", " in \x1b[35m")
    ),
    "syslog": each_line(lambda line: f"Mar 3 host vllm: #033[1;36m(Worker pid=7)#033[0;0m {line}#033[0m"),
    "ranks": each_line(lambda line: f"[rank0]: {line}\n[rank1]: {line}"),
    "docker-json": each_line(lambda line: json.dumps({"log": f"\x1b[36m{line}\n", "stream": "stderr"})),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_the_wrapping_changes_nothing(read_log, content):
    plain, wrapped = read_log(LOG.encode()), read_log(content)
    assert wrapped.problems == [("cuda_graphs", "startup")]
    assert (wrapped.profile["engines"], wrapped.flags) == (plain.profile["engines"], plain.flags)
    assert "\x1b" not in wrapped.raw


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
    assert headline in result.raw.splitlines()[2]
    assert result.profile["engines"][0]["engine"] == engine


def test_a_log_can_be_piped_in():
    command = [sys.executable, "-m", "kvgate", "doctor", "--log", "-"]
    done = subprocess.run(command, input=LOG, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "memory for CUDA graphs ran out" in done.stdout
