"""Reads a task's `generation_kwargs`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from maxtrain.errors import ConfigError
from maxtrain.inference.sampling import Sampler

# Options that are not implemented, and the values at which they do nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "min_p": 0}


class GenerationOptions(NamedTuple):
    max_gen_toks: int
    until: tuple[str, ...]
    sampler: Sampler


def read_options(task: str, given: Mapping[str, Any]) -> GenerationOptions:
    options: dict[str, Any] = dict(normalize_gen_kwargs(dict(given)))
    max_gen_toks = options.pop("max_gen_toks")
    until = tuple(stop for stop in options.pop("until") if stop)
    do_sample = options.pop("do_sample")
    temperature = float(options.pop("temperature", 0))
    top_k = options.pop("top_k", None) or 0
    top_p = options.pop("top_p", None) or 1.0
    for name, value in options.items():
        if value is not None and value != _NEUTRAL.get(name):
            raise ConfigError(f"The task {task} generates with {name}={value}, which is not implemented.")
    if max_gen_toks < 1:
        raise ConfigError(f"The task {task} has max_gen_toks={max_gen_toks}, which must be 1 or more.")

    if do_sample and temperature:
        sampler = Sampler("composite", temperature, top_k, top_p)
    else:
        sampler = Sampler("greedy", 0.0, 0, 1.0)
    return GenerationOptions(max_gen_toks, until, sampler)
