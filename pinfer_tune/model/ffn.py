"""The description of a layer's feed-forward network: its experts, and how they are chosen."""

from dataclasses import dataclass

from pinfer_tune.system.errors import InputError


@dataclass(frozen=True)
class Ffn:
    """Its experts stream, and a dense one is a single expert."""

    neurons: int  # in one expert
    experts: int = 1
    top_k: int = 0  # experts for each token; 0 without a router
    renormalise: bool = True  # the weights of the chosen experts add up to 1
    shared_neurons: int = 0  # of an expert that every token uses, and that stays in memory
    shared_output_gate: bool = False  # a sigmoid of the input scales that expert's output
    # An expert's weight is a sigmoid instead of a softmax, and it is chosen by that plus a bias.
    sigmoid_router: bool = False
    routed_scale: float = 1.0  # of the weights
    groups: int = 1  # of experts, of which only the best `chosen_groups` are chosen from
    chosen_groups: int = 1
    expert_biases: bool = False  # in the router, and in each expert's three matrices
    # The router, the shared expert and the routed ones each have their own norm of the input. The
    # last two have one on their output too, and each expert's weight has a learnt scale.
    separate_norms: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= self.experts or (self.experts > 1 and not self.top_k):
            raise InputError(f"a token cannot use {self.top_k} of {self.experts} experts")
        if (self.groups, self.chosen_groups) != (1, 1):
            self._check_groups()
        if self.separate_norms and not (self.top_k and self.shared_neurons):
            raise InputError("separate norms need routed experts and a shared one")

    def _check_groups(self) -> None:
        size, rest = divmod(self.experts, max(self.groups, 1))
        fits = 0 < self.chosen_groups <= self.groups and self.top_k <= self.chosen_groups * size
        if not (fits and self.sigmoid_router) or rest or size < 2:
            raise InputError(
                f"a token cannot use {self.top_k} of {self.experts} experts "
                f"from {self.chosen_groups} of {self.groups} groups"
            )

    @property
    def active_share(self) -> float:
        """The share of the experts that one token uses."""
        return (self.top_k or 1) / self.experts

    def shared_matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        if not self.shared_neurons:
            return {}
        inward = (self.shared_neurons, hidden)
        return {"shared_gate": inward, "shared_up": inward, "shared_down": inward[::-1]}

    def vectors(self, hidden: int) -> dict[str, int]:
        """The length of each bias, norm and scale."""
        vectors = {"shared_output_gate": hidden} if self.shared_output_gate else {}
        if self.sigmoid_router:
            vectors["selection_bias"] = self.experts
        if self.expert_biases:
            vectors |= dict.fromkeys(("gate_bias", "up_bias"), self.experts * self.neurons)
            vectors |= {"down_bias": self.experts * hidden, "router_bias": self.experts}
        if self.separate_norms:
            norms = ("router_norm", "shared_norm", "shared_output_norm", "routed_output_norm")
            vectors |= dict.fromkeys(norms, hidden) | {"expert_scales": self.experts}
        return vectors
