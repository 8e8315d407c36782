"""A config's hot set, in the model's own terms."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.store.store import Store


def hot_neurons(store: Store, profile: Path, params: Params) -> NDArray[np.bool_]:
    """[layers, experts, neurons], by their original ids."""
    model, order = store.architecture, store.neuron_order()
    clustering = Clustering(store.packing.layouts, params.cluster_size)
    ranking = Ranking(clustering, Profile(profile).counts(store))
    hot = np.zeros(clustering.count, np.bool_)
    hot[ranking.order[: ranking.hot(params.hot_neuron_threshold)]] = True
    stored = hot.reshape(model.layers, -1).repeat(clustering.widths, axis=1)
    by_id = [row[np.argsort(order.originals(layer))] for layer, row in enumerate(stored)]
    return np.reshape(by_id, (model.layers, model.experts, -1))[..., : model.neurons]
