import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from pinfer_tune.plugin import SLOTS, Backend, Layout, Task
from pinfer_tune.testing import BackendSuite


class TestExample(BackendSuite):
    backend = "example"  # by name, so that the entry point is tested too

    @pytest.mark.parametrize("tokens", [1, 256])
    @pytest.mark.parametrize("hidden", [25, 4096])
    def test_it_keeps_within_its_scratch_bytes(
        self, subject: Backend, records: Layout, hidden: int, tokens: int
    ) -> None:
        """The suite cannot see a backend's memory, but NumPy reports its own to tracemalloc."""
        layout = replace(records, hidden=hidden, experts=1)
        inputs, scales = np.ones((tokens, hidden), np.float32), np.ones((tokens, 1), np.float32)
        task = Task(inputs, scales, np.zeros(inputs.shape), np.zeros(layout.layer_bytes, np.uint8))
        task.tokens, task.mask = tokens, np.ones((tokens, layout.neurons), np.bool_)

        tracemalloc.start()
        compute = subject.open(layout, tokens, 1)
        compute.submit(task, np.array([[SLOTS, 0, 0, layout.neurons]]))
        compute.wait()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes <= subject.scratch_bytes(layout, tokens, 1)
