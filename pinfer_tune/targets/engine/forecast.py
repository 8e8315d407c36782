"""A config's speeds on a workload, from a trace and a device's rates. All of it is modelled."""

from dataclasses import dataclass

from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.predictor import Predictor
from pinfer_tune.cost.rates import Rates
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.offloading import sharing_of
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.trace import Trace
from pinfer_tune.measure.workload import Workload


@dataclass(frozen=True)
class Forecast:
    """For one client."""

    tokens_per_s: float
    prefill_tokens_per_s: float
    time_to_first_token_s: float


def forecast(
    fitter: Fitter, params: Params, trace: Trace, rates: Rates, workload: Workload
) -> Forecast:
    predictor = Predictor(CostModel(fitter.memory.packing, params.selector, rates), trace)
    ranking, sharing = fitter.ranking(params.cluster_size), sharing_of(fitter, params)
    position = workload.prompt_tokens + workload.answer_tokens // 2
    answering = fitter.as_run(params, position)
    token_s = float(predictor.token_seconds(answering, ranking, sharing, position).mean())
    reading = fitter.as_run(params, workload.prompt_tokens, workload.new_tokens)
    prompt_s = predictor.prompt_seconds(
        reading, ranking, sharing, workload.new_tokens, workload.shared_tokens
    )
    return Forecast(1 / token_s, workload.new_tokens / prompt_s, prompt_s)
