"""Every kernel compiles as CUDA. No GPU is needed for that."""

import re
from importlib.resources import files
from importlib.util import find_spec

import pytest
from pinfer_tune.backends.gpu.products import QUANTS
from pinfer_tune.backends.gpu.source import source_of
from support import need

from pinfer_tune.system.errors import RunError

TYPES = [quant.upper() for quant in QUANTS]
SWITCHES = ("CENTRED", "OUTPUT_NORMS", "SEPARATE_NORMS", "SHARED_GATE")
# Between them, they reach every type, every #if and the largest local arrays.
DEFINES = {
    "products.cl": [{"GROUP": 128, "TYPE": one, "UNALIGNED": 0} for one in TYPES],
    "experts.cl": [
        {
            "GROUP": group,
            "GATE_TYPE": gate,
            "UP_TYPE": up,
            "DOWN_TYPE": down,
            "UNALIGNED": group > 128,
        }
        for group, (gate, up, down) in zip(
            (128, 128, 512), (TYPES[:3], TYPES[4:], TYPES[3:6]), strict=True
        )
    ],
    "neurons.cl": [{"GROUP": 256, "TYPE": one, "UNALIGNED": 0} for one in TYPES[:3]],
    "elementwise.cl": [{"GROUP": 256}],
    "residual.cl": [{"GROUP": 1024, "HIDDEN": 7168} | dict.fromkeys(SWITCHES, on) for on in (0, 1)],
    "router.cl": [{"GROUP": 256, "EXPERTS": 512, "TOP_K": 10, "GROUPED": on} for on in (0, 1)],
    "attention.cl": [
        {"GROUP": 256, "DIM": 128, "QUERIES": 32, "KEYS": 64, "GATHERED": 8},
        {"GROUP": 256, "DIM": 512, "QUERIES": 8, "KEYS": 32, "GATHERED": 8},
    ],
    "delta_net.cl": [{"GROUP": 256, "KEY_DIM": 128}],
}


@pytest.fixture
def compiler():
    need(find_spec("cuda"), "needs the cuda extra")
    from pinfer_tune.backends.cuda import compiler

    return compiler


def test_no_file_is_left_out():
    names = [file.name for file in files("pinfer_tune.backends.gpu").joinpath("kernels").iterdir()]
    assert DEFINES.keys() == {name for name in names if name.endswith(".cl")}


@pytest.mark.parametrize("architecture", [61, 86, 90])
@pytest.mark.parametrize("file", DEFINES)
def test_every_kernel_compiles_to_machine_code(compiler, file, architecture):
    need(architecture in compiler.architectures(), "needs the NVRTC of CUDA 12")
    sources = [source_of(file, defines) for defines in DEFINES[file]]
    codes = [compiler.compile_source(source, architecture) for source in sources]
    assert all(code.startswith(b"\x7fELF") for code in codes)
    for kernel in re.findall(r"^KERNEL (\w+)", sources[0], re.MULTILINE):
        assert f".text.{kernel}\0".encode() in codes[0]


def test_an_unknown_gpu_gets_the_ptx_of_an_earlier_one(compiler):
    code = compiler.compile_source(source_of("elementwise.cl", {"GROUP": 256}), 99)
    assert b".entry weigh" in code
    assert b".target sm_90" in code


def test_a_fault_is_reported_with_its_line(compiler):
    with pytest.raises(RunError, match=r"kernels.cu\(2\)"):
        compiler.compile_source("\nnonsense", 86)


def test_compiled_code_is_cached_and_damage_is_noticed(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = source_of("elementwise.cl", {"GROUP": 256})
    code = compiler.compiled(source, 86)
    assert compiler.compiled(source, 90) != code
    monkeypatch.setattr(compiler, "compile_source", lambda *_: b"again")
    assert compiler.compiled(source, 86) == code
    for file in tmp_path.rglob("*.bin"):
        file.write_bytes(file.read_bytes()[:-1])
    assert compiler.compiled(source, 86) == b"again"
