"""The defaults for a whole token on a made-up card, at the sizes of real models."""

from types import SimpleNamespace

import pytest

from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.load import _refitted
from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Processor
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import LayerSpec, ModelSpec, Transformer
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import GIB, MIB

ATTENTION = Attention(32, 4, 128, (1.0,) * 64, 0.1)
SHAPE = Transformer(151_936, 1e-6, tied_head=False, trained_context=1 << 17)
MIXTURE = ModelSpec(
    "30B", (LayerSpec(ATTENTION, Ffn(768, 128, 8)),) * 48, 2048, "silu", transformer=SHAPE
)
DENSE = ModelSpec("14B", (LayerSpec(ATTENTION, Ffn(17408)),) * 40, 5120, "silu", transformer=SHAPE)
CUDA = {"accelerator": "cuda"}


def fitter(vram_gib, memory_gib, model=MIXTURE, context=4096, shared=False, record="tile"):
    offload = Offload(Processor("gpu", "card", 24 * GIB, shared), int(vram_gib * GIB), 300 * MIB)
    packing, backend = Packing(model, "q4_0", record), registry.backend("native")
    memory = MemoryModel(packing, backend, context, 100 * MIB, {"cuda": offload})
    return Fitter(memory, int(memory_gib * GIB), None)


def test_with_room_on_the_host_the_device_is_all_cache_and_full():
    params = (fit := fitter(8, 32)).default(CUDA)
    assert (params.offload, params.chunk_size, params.cpu_layers) == ("token", 2048, ())
    assert (params.vram_cache_size, params.hot_neuron_threshold) == (params.vram_size, 1)
    assert params.vram_size + fit.memory.device_plan(params).fixed_bytes == 8 * GIB
    assert params.vram_size > 6 * GIB


def test_a_hot_set_makes_up_for_what_the_host_lacks():
    params = fitter(8, 14).default(CUDA)
    assert params.hot_neuron_threshold == 1
    assert 2 * GIB < params.vram_size - params.vram_cache_size < 3 * GIB


def test_a_model_that_fits_the_device_needs_little_of_the_host():
    params = (fit := fitter(20, 2)).default(CUDA)
    assert (params.hot_neuron_threshold, fit.plan(params).hot_bytes) == (1, 0)


def test_a_model_that_fits_neither_has_three_tiers():
    params = fitter(8, 6).default(CUDA)
    assert params.vram_cache_size == pytest.approx(params.vram_size / 2)
    assert params.cache_size > 4 * GIB


def test_a_somewhat_shorter_chunk_comes_before_reading_from_disk():
    roomy = fitter(8, 32)
    hot = {"vram_cache_size": 0, "chunk_size": 1024}
    needed = roomy.plan(roomy.default(CUDA | hot)).total_bytes
    params = roomy.within(needed).default(CUDA | {"vram_cache_size": 0})
    assert (params.chunk_size, params.hot_neuron_threshold) == (1024, 1)


def test_layers_leave_the_device_only_as_far_as_they_must():
    fit = fitter(3, 32, context=32768)
    params = fit.default(CUDA)
    assert 0 < len(params.cpu_layers) < 24
    with pytest.raises(InputError, match="--vram of 3 GiB is too small"):
        fit.default(CUDA | {"offload": "token", "cpu_layers": params.cpu_layers[:-1]})


@pytest.mark.parametrize(("model", "shared"), [(MIXTURE, False), (MIXTURE, True), (DENSE, False)])
@pytest.mark.parametrize("vram_gib", [6, 22])
def test_the_usual_number_of_clients_can_run_together(model, shared, vram_gib):
    params = (fit := fitter(vram_gib, 32, model, shared=shared)).default(CUDA)
    assert Lending.of(fit.memory, params, 0).most_sequences(1000, 0) >= 4


def test_knobs_that_the_user_sets_hold():
    fit = fitter(8, 32)
    assert fit.default(CUDA | {"vram_cache_size": GIB}).vram_cache_size == GIB
    assert fit.default(CUDA | {"shared_size": GIB}).offload == "ffn"
    by_neuron = fitter(8, 32, record="neuron")
    assert by_neuron.default(CUDA).offload == "ffn"
    with pytest.raises(InputError, match="since this store has neuron records"):
        by_neuron.default(CUDA | {"offload": "token"})


def test_a_tuned_config_is_divided_anew_on_a_larger_card_and_keeps_its_share_of_cache():
    params = fitter(3, 8, context=32768).default(CUDA)
    params = params.model_copy(update={"vram_cache_size": params.vram_size // 4})
    tuned = SimpleNamespace(
        params=params, budget=SimpleNamespace(vram_bytes=3 * GIB, context=32768)
    )
    again = _refitted(tuned, params, {}, fitter(10, 8, context=32768))
    assert (bool(params.cpu_layers), again.cpu_layers, again.chunk_size) == (True, (), 2048)
    assert again.vram_cache_size == pytest.approx(again.vram_size / 4)
