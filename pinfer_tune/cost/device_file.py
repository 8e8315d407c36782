"""A device's rates from what `pinfer-tune devices --json` printed there."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from pinfer_tune.cost.rates import CpuRates, Drag, Storage
from pinfer_tune.measure.bandwidth import DEPTHS, READ_SIZES
from pinfer_tune.model.weight_types import Quant
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, read_settings, validate

SCHEMA_VERSION = 1


class _Device(BaseModel):
    cpu: str
    cores: int = Field(ge=1, le=1024)


class _Read(BaseModel):
    read_bytes: int
    depth: int
    bytes_per_s: PositiveFloat


class _Disk(BaseModel):
    random_reads: list[_Read]
    drag: Drag


class DeviceFile(BaseModel):
    device: _Device
    available_memory_bytes: PositiveInt
    memory_bytes_per_s: PositiveFloat
    storage: _Disk
    rates: CpuRates

    def disk(self) -> Storage:
        speeds = {(one.read_bytes, one.depth): one.bytes_per_s for one in self.storage.random_reads}
        try:
            table = [[speeds[size, depth] for depth in DEPTHS] for size in READ_SIZES]
        except KeyError as error:
            raise InputError(f"the device's file has no read of size and depth {error}") from None
        return Storage(table, self.storage.drag, DEPTHS)

    def cpu(self, types: Collection[Quant]) -> CpuRates:
        """No kernel is faster than the memory, even if someone has edited that figure."""
        if lacking := set(types) - self.rates.kernels.keys():
            raise InputError(f"the device's file has no rate for {min(lacking)}; measure it again")
        least_s = 1 / self.memory_bytes_per_s
        kernels = {
            quant: one.no_faster_than(least_s, quant) for quant, one in self.rates.kernels.items()
        }
        return replace(self.rates, kernels=kernels)


def read_device_file(path: Path) -> DeviceFile:
    content = read_settings(path, "JSON")
    check_version(content.get("schema_version", SCHEMA_VERSION), SCHEMA_VERSION, path)
    if "rates" not in content:
        raise InputError(
            f"{path} has no rates of kernels; on that device, save the output of "
            "`pinfer-tune devices --json`, without --quick, from this release"
        )
    return validate(DeviceFile, content, path)
