"""The opencl and onnx backends as a user meets them, on whatever processor they find."""

import os
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import cli, cli_json, make_checkpoint, need, refusal, watched

from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import Case
from pinfer_tune.plugin import Layout
from pinfer_tune.system.units import MIB

LOSSLESS = ("--quant", "f16", "--context", 128, "--max-kl", 0)


def sighting(name, **env):
    found = cli_json("devices", "--quick", env=os.environ | env)["backends"]
    return next(backend for backend in found if backend["name"] == name)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16}
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", **sizes)


def test_run_writes_a_config_that_generate_runs_within_its_budgets(accelerator, mixture, tmp_path):
    options = (mixture, *LOSSLESS, "--backend", accelerator, "--vram", "40MiB")
    whole = cli_json("run", *options, "--dry-run")["memory"]
    budget = sum(whole.values()) - whole["hot_bytes"] + 20 * MIB  # the records are 36 MiB
    # Left free, the search would all but empty an accelerator that a CPU emulates.
    sizes = ("--set", "shared_size=0", "--set", "vram_size=8MiB..12MiB")
    search = ("--memory", budget, *sizes, "--time", "30s")
    config = cli_json("run", *options, *search, "--out", tmp_path)
    assert (config["backend"], config["search"]["failed_trials"]) == (accelerator, 0)
    assert config["measured"]["accelerator_share"] > 0
    assert config["measured"]["read_bytes_per_token"] > 0
    emulated = config["processor"]["kind"] == "cpu"
    assert config["label"] == (f"{accelerator} emulated on the CPU" if emulated else None)

    usage = watched("generate", tmp_path, "Hello", "--max-tokens", 12)
    expected = cli_json("generate", mixture, "Hello", *LOSSLESS, "--max-tokens", 12)
    assert usage.output["tokens"] == expected["tokens"]
    assert usage.peak_rss_bytes <= budget


def test_a_gguf_of_a_type_that_only_some_backends_have_runs(accelerator, tmp_path):
    model = make_checkpoint(tmp_path / "model", hidden_size=64, intermediate_size=128)
    file = convert(model, lambda name: Type.Q5_1 if "ffn" in name else Type.F16)
    options = ("--backend", accelerator, "--vram", "40MiB", "--set", "shared_size=0")
    found = cli_json("bench", file, "--tokens", 3, "--context", 64, *options)
    assert found["accelerator_share"] > 0
    assert (found["source_kl"] > 0) == (accelerator == "opencl")  # which takes it as q8_0


def test_a_cpu_is_not_called_a_gpu_or_an_npu_nor_used_unless_named(accelerator, llama):
    env = {"PINFER_TUNE_OPENCL_DEVICE": "portable computing", "PINFER_TUNE_ONNX_PROVIDER": "cpu"}
    found = sighting(accelerator, **env)
    need(found["processor"], "needs PoCL")
    assert found["processor"]["kind"] == "cpu"
    assert found["runs_on"].startswith("CPU (emulating an accelerator), ")
    assert "Found" not in cli("run", llama, "--dry-run", env=os.environ | env).stderr


def test_kernels_times_it_and_labels_emulation(accelerator):
    small = ("--hidden", 64, "--neurons", 512, "--memory", "1M", "--time", "0.01s")
    text = cli("kernels", "--backend", accelerator, "--quant", "q4_0", *small).stdout
    emulated = registry.accelerator(accelerator).processor().kind == "cpu"
    assert text.count("FFN, ") == 8
    assert text.count(f"{accelerator} (emulated)") == 8 * emulated


@pytest.mark.parametrize("accelerator", ["opencl"], indirect=True)
class TestOpencl:
    def test_without_a_driver_it_says_how_to_get_one_and_the_rest_works(
        self, accelerator, llama, tmp_path
    ):
        none = {"OCL_ICD_VENDORS": str(tmp_path)}
        assert "install your GPU maker's" in sighting(accelerator, **none)["unavailable"]
        env = os.environ | none
        assert "no OpenCL driver" in refusal("run", llama, "--backend", accelerator, env=env)
        config = cli_json("run", llama, "--time", "5s", "--out", tmp_path / "out", env=env)
        assert config["backend"] == "native"

    @pytest.mark.parametrize(
        ("name", "kind", "expected"),
        [
            ("GeForce", "GPU", "gpu"),
            ("llvmpipe", "GPU", "cpu"),
            ("FPGA Emulation", "ACCELERATOR", "cpu"),
        ],
    )
    def test_software_that_calls_itself_a_gpu_is_a_cpu(self, accelerator, name, kind, expected):
        import pyopencl
        from pinfer_tune.backends.opencl.device import processor_of

        device = SimpleNamespace(
            name=name, type=getattr(pyopencl.device_type, kind), platform=SimpleNamespace(name=""),
            driver_version="1", host_unified_memory=False, global_mem_size=MIB,
        )  # fmt: skip
        assert processor_of(device).kind == expected

    def test_a_full_device_is_a_memory_error(self, accelerator, monkeypatch):
        """The driver itself refuses, since the backend is told of a larger limit than it has."""
        backend = registry.backend(accelerator)
        largest = backend.device().largest_buffer
        monkeypatch.setattr(backend.device(), "largest_buffer", 2 * largest)
        compute = backend.open(Layout("f16", "tile", "silu", True, 32, 1, 32), 1, 0)
        with pytest.raises(MemoryError):
            compute.pin(np.empty(largest + MIB, np.uint8))

    @pytest.mark.parametrize("record", ["tile", "neuron"])
    def test_a_layer_may_be_larger_than_the_largest_buffer(self, accelerator, monkeypatch, record):
        backend, layout = (
            registry.backend(accelerator),
            Layout("q8_0", record, "silu", True, 300, 3, 160),
        )
        largest = layout.layer_bytes // 4 + 1
        monkeypatch.setattr(backend.device(), "largest_buffer", largest)
        for case in (Case(layout), Case(layout, 5, 0.5)):
            assert not case.fault(case.run(backend, 64, 0))
        compute = backend.open(layout, 1, 0)
        compute.pin(case.records)
        assert max(buffer.size for buffer in compute._pinned[0].buffers) <= largest


@pytest.mark.parametrize("accelerator", ["onnx"], indirect=True)
def test_a_provider_that_did_not_run_the_graph_is_not_reported(accelerator):
    import onnxruntime

    built_in = "QNNExecutionProvider" in onnxruntime.get_available_providers()
    if built_in or find_spec("onnxruntime_qnn"):
        pytest.skip("needs a build without QNN")
    found = sighting(accelerator, PINFER_TUNE_ONNX_PROVIDER="qnn")
    assert found["processor"] is None
    assert "no provider runs the graph (QNN" in found["unavailable"]
