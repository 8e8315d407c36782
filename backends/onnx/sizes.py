"""The sizes of the graphs. NPUs need static shapes, so these are fixed in advance."""

from pinfer_tune.plugin import Layout
from pinfer_tune.system.units import KIB

BATCH = 16  # tokens in a prompt's graph; decoding has a graph for one
GRAPH_BYTES = 768 * KIB  # what the sessions of one graph take beside its weights

_MIN_NEURONS, _MAX_NEURONS = 128, 512


def graph_neurons(layout: Layout) -> int:
    """A graph always runs whole, so this prefers a size that divides an expert evenly."""
    step = layout.record_neurons
    most = min(_MAX_NEURONS, layout.expert_neurons) // step * step
    sizes = range(most, _MIN_NEURONS - 1, -step)
    return next((size for size in sizes if not layout.expert_neurons % size), most)
