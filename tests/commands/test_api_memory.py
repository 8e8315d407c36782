"""The Python API inside its memory budget. Each program runs in a process of its own."""

import json
import signal
import subprocess
import sys

import pytest
from chat_models import set_template
from support import finished, make_checkpoint, need, refusal, stored_trials, wait_until

import pinfer_tune
from pinfer_tune.system.units import MIB

PRELUDE = """
import json, re, sys, time
import pinfer_tune

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

model, memory = sys.argv[1], int(sys.argv[2])
setup = pinfer_tune.Setup(quant="f16", context=128, max_kl=0, memory_bytes=memory)
"""


def command(source, model, memory_bytes):
    need(sys.platform == "linux", "reads Linux's /proc")
    return [sys.executable, "-P", "-c", PRELUDE + source, str(model), str(memory_bytes)]


def printed(source, model, memory_bytes, **options):
    return json.loads(subprocess.check_output(command(source, model, memory_bytes), **options))


@pytest.fixture(scope="module")
def tight(streaming):
    """A model, and a budget that it fills."""
    return streaming[0], int(streaming[-1].split()[0]) * MIB


def test_tuning_and_then_loading_stays_within_the_budget(tight, tmp_path):
    source = """
tuned = pinfer_tune.tune(model, setup, time_s=1, trials=1)
for _ in range(2):  # the second model takes the place of the first
    tokens = list(pinfer_tune.load("tuned").generate("Why is ice slippery?", chat=True))
print(json.dumps([tuned.budget.memory_bytes, status("VmHWM")]))
"""
    budget_bytes, peak_bytes = printed(source, *tight, cwd=tmp_path)
    assert peak_bytes <= budget_bytes == tight[1]


def test_ctrl_c_in_tune_reaches_the_caller_and_keeps_the_best_config(tight, tmp_path):
    source = """
try:
    pinfer_tune.tune(model, setup, time_s=60, progress=True)
except KeyboardInterrupt:
    print(json.load(open("tuned/tuned.json"))["search"]["interrupted"])
"""
    study = tmp_path / "tuned" / "study.db"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(source, *tight), cwd=tmp_path, **pipes) as caller:
        wait_until(study.exists)
        wait_until(lambda: any(map(finished, stored_trials(f"sqlite:///{study}"))))
        caller.send_signal(signal.SIGINT)
        output, log = caller.communicate()
    assert output == "True\n"
    assert "The same command resumes" in log
    assert "KeyboardInterrupt" not in log


def test_tune_raises_bad_input_in_the_caller(tmp_path):
    with pytest.raises(pinfer_tune.InputError, match="missing"):
        pinfer_tune.tune(tmp_path / "missing", out=tmp_path / "tuned")


def test_a_huge_prompt_is_refused_quickly_and_within_the_budget(tight):
    source = """
loaded, causes = pinfer_tune.load(model, setup), []
list(loaded.generate("Hi", max_tokens=1))
started = time.process_time()
for size in (10_000_000, 16_000):
    prompt = "word " * (size // 5)
    for chat in (False, True):
        try:
            loaded.generate(prompt, chat=chat)
        except pinfer_tune.InputError as error:
            causes.append(str(error))
print(json.dumps([causes, time.process_time() - started, status("VmHWM") - 10_000_000]))
"""
    causes, elapsed_s, peak_bytes = printed(source, *tight)  # without the caller's own text
    assert peak_bytes <= tight[1]
    assert elapsed_s < 1
    assert ["the context of 128 tokens; shorten it" in cause for cause in causes] == [True] * 4


def test_a_large_template_borrows_the_engines_memory(tight, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 16}
    template = "{% if tools %}" + "{{ a }}" * 500 + "{% endif %}{{ messages[0].content }}"
    model = set_template(make_checkpoint(tmp_path, "mixtral", **sizes), template)
    source = """
loaded = pinfer_tune.load(model, setup)
unfinished = loaded.generate("Hi")
first = next(unfinished).id
again = next(loaded.generate("Hi", chat=True)).id
print(json.dumps([first == again, status("VmHWM")]))
"""
    same, peak_bytes = printed(source, model, tight[1])
    assert same
    assert peak_bytes <= tight[1]


def test_the_command_refuses_a_template_that_allocates(tmp_path):
    model = set_template(make_checkpoint(tmp_path), "{{ ('a' * 200000000) | length }}")
    assert "chat template needs more memory" in refusal("generate", model, "Hi", "--chat")
