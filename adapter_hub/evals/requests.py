"""From what a run is asked for to its models and its plan."""

import asyncio
from dataclasses import dataclass

import msgspec

from adapter_hub.catalog.names import BASE
from adapter_hub.errors import BadRequest, LimitExceeded
from adapter_hub.evals.classifiers import READ_FIELDS, is_classifier
from adapter_hub.evals.datasets import unused_fields
from adapter_hub.evals.examples import Example
from adapter_hub.evals.plans import MAX_MODELS, NO_BASELINE, Decoding, PlannedModel, RunPlan
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Model


@dataclass(frozen=True)
class RunRequest:
    examples: list[Example]
    filename: str
    models: list[str]  # NAME@* is every version
    baseline: str | None  # None is the base if it is listed, or else the first; in a series, the base
    decoding: Decoding
    reuse: bool = False  # take an equal run, if one is done or running
    series: str | None = None  # join the run of this name, if there is one that measures alike


async def _expand(hub: Hub, patterns: list[str]) -> dict[str, Model]:
    names: dict[str, None] = {}
    for pattern in dict.fromkeys(patterns):
        name = pattern.removesuffix("@*")
        versions = await hub.models.versions_of(name) if name != pattern else []
        targets = await asyncio.to_thread(hub.catalog.records.targets, name)
        sides = list(map(str, targets)) if len(targets) > 1 else [name]
        names |= dict.fromkeys([f"{name}@{version.version}" for version in versions] or sides)
        if len(names) > MAX_MODELS:
            raise LimitExceeded(
                f"That is over the limit of {MAX_MODELS} models in one run. Name fewer versions.", "models"
            )
    return {name: await hub.models.exactly(name) for name in names}


async def choose_models(hub: Hub, request: RunRequest) -> tuple[dict[str, Model], str | None]:
    """The models, and which of them is the baseline."""
    models = await _expand(hub, request.models)
    bases = (name for name, model in models.items() if not model.adapter)
    usual = next(bases, next(iter(models)))
    if request.series:
        usual = NO_BASELINE if is_classifier(models[usual]) else BASE
    if (baseline := request.baseline or usual) == NO_BASELINE and baseline not in models:
        return models, None
    if baseline not in models:
        models[baseline] = await hub.models.exactly(baseline)
        if models[baseline].is_split:
            raise BadRequest(f"{baseline} splits its requests. Name one of its targets as the baseline.", "baseline")
    return models, baseline


def plan_run(request: RunRequest, models: dict[str, Model], baseline: str | None) -> RunPlan:
    """Refuses a run that would measure nothing, or compare unlike things."""
    examples, decoding = request.examples, request.decoding
    classifiers = [name for name, model in models.items() if is_classifier(model)]
    if classifiers and (others := [name for name in models if name not in classifiers]):
        raise BadRequest(f"{classifiers[0]} classifies, and {others[0]} writes. Evaluate each kind apart.", "models")
    if classifiers and (decoding.samples > 1 or decoding.temperature):
        raise BadRequest(f"{classifiers[0]} is a classifier, which draws no samples. Leave those options out.")
    alone = 0 if classifiers else sum(example.expected is None for example in examples)
    if alone == len(examples) and not decoding.max_tokens:
        raise BadRequest("No row has an expected reply, so there is no loss to measure. Raise max_tokens above 0.")
    return RunPlan(
        request.filename,
        len(examples),
        {name: PlannedModel.of(model) for name, model in models.items()},
        baseline,
        unused_fields=[name for name in unused_fields(examples) if not (classifiers and name in READ_FIELDS)],
        prompts_alone=alone,
        series=request.series,
        classifies=bool(classifiers),
        **msgspec.structs.asdict(decoding),
    )
