"""A config's hot set, in the model's own terms."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.store.store import Store


def hot_neurons(store: Store, profile: Path, params: Params) -> NDArray[np.bool_]:
    """[layers, experts, neurons], by their original ids. A smaller layer is padded with False."""
    ffns, order = store.architecture.ffns, store.neuron_order()
    clustering = Clustering(store.packing.layouts, params.cluster_size)
    ranking = Ranking(clustering, Profile(profile).counts(store))
    hot = np.zeros(clustering.count, np.bool_)
    hot[ranking.order[: ranking.hot(params.hot_neuron_threshold)]] = True
    shape = (len(ffns), max(ffn.experts for ffn in ffns), max(ffn.neurons for ffn in ffns))
    by_id = np.zeros(shape, np.bool_)
    for layer, (ffn, clusters) in enumerate(zip(ffns, clustering.by_layer(hot), strict=True)):
        neurons = order.restore(layer, clusters.repeat(clustering.widths(layer)))
        by_id[layer, : ffn.experts, : ffn.neurons] = neurons.reshape(ffn.experts, -1)[
            :, : ffn.neurons
        ]
    return by_id
