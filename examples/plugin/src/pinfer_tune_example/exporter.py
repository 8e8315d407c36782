"""An exporter for a runtime that reads its knobs from an INI file, and its hot set from a CSV."""

import configparser
import io

import numpy as np

from pinfer_tune.plugin import Export, ExportJob, InputError

_CARRIED = ("cluster_size", "cache_size", "cache_policy", "prefetch_depth", "threads")
_DROPPED = {
    "io_depth": "it suits pinfer-tune's own reader",
    "merge_size": "it suits pinfer-tune's own reader",
}


def _knobs(job: ExportJob) -> bytes:
    config, text = configparser.ConfigParser(interpolation=None), io.StringIO()
    config["model"] = {"name": job.tuned.model, "hot_neurons": str(job.out / "hot.csv")}
    config["knobs"] = {knob: str(getattr(job.tuned.params, knob)) for knob in _CARRIED}
    config.write(text)
    return text.getvalue().encode()


def _hot_neurons(job: ExportJob) -> bytes:
    """A line for each expert of each layer. A dense layer is one expert."""
    hot, lines = job.hot_set(), ["layer,expert,neurons\n"]
    for layer, expert in np.ndindex(hot.shape[:2]):
        ids = " ".join(map(str, np.flatnonzero(hot[layer, expert])))
        lines.append(f"{layer},{expert},{ids}\n")
    return "".join(lines).encode()


class IniExporter:
    name = "ini"

    def export(self, job: ExportJob) -> Export:
        if job.tuned.params.lossy:
            raise InputError("the exporter ini takes no lossy config; tune again with --max-kl 0")
        return Export(
            files={"knobs.ini": _knobs(job), "hot.csv": _hot_neurons(job)},
            carried=(*_CARRIED, "hot_neuron_threshold"),  # as the neurons that it pins
            dropped=_DROPPED,
        )
