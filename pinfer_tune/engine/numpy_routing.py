"""A router's choice in NumPy. pt_router, in csrc/pinfer.h, gives the rule."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pinfer_tune.engine.numpy_blocks import sigmoid, softmax
from pinfer_tune.hooks.host import RouterVectors
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.weight_types import Floats


def _in_best_groups(ffn: Ffn, merits: Floats) -> Floats:
    grouped = merits.reshape(len(merits), ffn.groups, -1).copy()
    totals = np.sort(grouped)[..., -2:].sum(axis=-1)
    lesser = np.argsort(-totals, kind="stable")[:, ffn.chosen_groups :]
    np.put_along_axis(grouped, lesser[..., None], -np.inf, axis=1)
    return grouped.reshape(merits.shape)


@dataclass(frozen=True)
class Choice:
    """Each array is [tokens, experts]."""

    ffn: Ffn
    merits: Floats
    unscaled: Floats  # the softmax or the sigmoid; 0 for an expert that a token does not use
    weights: Floats

    @classmethod
    def of(cls, ffn: Ffn, vectors: RouterVectors, logits: Floats) -> Self:
        logits = logits if vectors.biases is None else logits + vectors.biases
        if vectors.selection_biases is None:
            unscaled, merits = softmax(logits), logits
        else:
            unscaled = sigmoid(logits)
            merits = _in_best_groups(ffn, unscaled + vectors.selection_biases)
        unchosen = np.argsort(-merits, axis=1, kind="stable")[:, ffn.top_k :]
        np.put_along_axis(unscaled, unchosen, 0, axis=1)
        weights = unscaled / unscaled.sum(axis=1, keepdims=True) if ffn.renormalise else unscaled
        scales = 1 if vectors.expert_scales is None else vectors.expert_scales
        return cls(ffn, merits, unscaled, weights * np.float32(ffn.routed_scale) * scales)

    def leave_out(self, assured: int, slacks: Floats) -> None:
        """Drops the experts that are worth less than their slack."""
        top_k, ranked = self.ffn.top_k, -np.sort(-self.merits)
        if top_k == self.ffn.experts or np.isinf(ranked[:, top_k]).any():  # none is passed over
            return
        chosen = self.unscaled > 0
        leads = np.where(chosen, self.merits - ranked[:, [top_k]], 0)
        if self.ffn.sigmoid_router:
            leads[chosen] /= self.unscaled[chosen]
        worth = top_k * self.unscaled / self.unscaled.sum(axis=1, keepdims=True) * leads
        self.weights[(self.merits < ranked[:, [assured - 1]]) & (worth < slacks)] = 0
