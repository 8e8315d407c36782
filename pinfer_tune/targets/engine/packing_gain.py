"""What packing a GGUF would gain over reading it in place, without packing it."""

from pinfer_tune.cost.rates import interleave_byte_s
from pinfer_tune.deploy.store_choice import repeated_reads
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.units import format_size


def interleaving_share(packing: Packing, params: Params, measured: Measured) -> float:
    """Of the time, the part that the cores spend on interleaving what is read in place."""
    byte_s = interleave_byte_s(packing.layout.quant, packing.model.hidden)
    clients = measured.request_split.clients if measured.request_split else 1
    read_bytes_per_s = measured.read_bytes_per_token * measured.tokens_per_s * clients
    return min(read_bytes_per_s * byte_s / params.threads, 0.5)


def packing_gain(packing: Packing, params: Params, measured: Measured) -> str:
    """A packed store spares the time that the cores spend on interleaving what is read."""
    if params.hot_neuron_threshold == 1:
        return "The model is read where it lies. It fits, so packing it would gain nothing."
    if sentence := repeated_reads(packing, params):
        return sentence
    share = interleaving_share(packing, params, measured)
    return (
        f"The model is read where it lies. Packing it, with --set layout=packed, would gain about "
        f"{share / (1 - share):.0%} (modelled) for {format_size(packing.packed_bytes)} of disk."
    )
