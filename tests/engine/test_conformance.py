import re
import subprocess
import sys

import pytest
from support import with_sample_types

from pinfer_tune.testing import BackendSuite, HostSuite


class TestNativeHost(HostSuite):
    backend = "native"


class TestNative(BackendSuite):
    backend = with_sample_types("native")


class TestReference(BackendSuite):
    backend = with_sample_types("reference")


FLAWS = {
    "masks": "task = replace(task, mask=None)",
    "threshold": "task = replace(task, threshold=0)",
    "biases": "task = replace(task, biases=None)",
    "floors": "task = replace(task, floors=None)",
    "batches": "task = replace(task, tokens=min(task.tokens, 32))",
    "keep_apart": "task.outputs[task.tokens :] = 0",
    "cluster_size": "clusters = clusters[clusters[:, 3] != 7]",
    "ragged": "task = replace(task, inputs=task.inputs * (task.inputs.shape[1] < 2048))",
    "real_length": "clusters = clusters[clusters[:, 2] < 8192]",
    "combine": "task = replace(task, mask=None) if task.threshold else task",
}
FLAWED = """
from dataclasses import replace
from pinfer_tune.backends.reference import ReferenceBackend
from pinfer_tune.testing import BackendSuite

class Flawed(ReferenceBackend):
    capabilities = replace(ReferenceBackend.capabilities, quants=("f16",), records=("neuron",),
                           activations=("silu",))
    def open(self, *args):
        compute = super().open(*args)
        def submit(task, clusters, sound=compute.submit):
            {flaw}
            sound(task, clusters)
        compute.submit = submit
        return compute

class TestFlawed(BackendSuite):
    backend = Flawed()
"""


@pytest.mark.parametrize("test", FLAWS)
def test_the_suite_catches_a_flaw_with_the_test_for_it(tmp_path, test):
    (tmp_path / "test_flawed.py").write_text(FLAWED.format(flaw=FLAWS[test]))
    command = [sys.executable, "-m", "pytest", "-q", "-k", f"{test} or precision"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 passed" in result.stdout
    assert re.search(rf"FAILED \S+::test_\w*{test}", result.stdout)
