"""A pipeline's scheduler_config.json, to our keys of sampling and back."""

from typing import Any, NamedTuple

from maxtrain.checkpoints.diffusers.options import (
    CLASS,
    WRITTEN_FOR,
    Keys,
    Options,
    other_than,
    shown,
    with_defaults,
)

SCHEDULER_CONFIG = "scheduler_config.json"


class _Scheduler(NamedTuple):
    name: str
    shift: str  # the option that is our `flow_shift`
    only: dict[str, tuple[Any, ...]]  # the options of which we follow just these values
    needed: dict[str, tuple[Any, Any]]  # those whose default we do not follow: that, and what we do


_OFF = (False, None)
_ONLY = {
    "num_train_timesteps": (1000,),
    "time_shift_type": ("exponential",),
    "shift_terminal": _OFF,
    "use_karras_sigmas": _OFF,
    "use_exponential_sigmas": _OFF,
    "use_beta_sigmas": _OFF,
}
_BY_SAMPLER = {
    "euler": _Scheduler(
        "FlowMatchEulerDiscreteScheduler",
        shift="shift",
        only=_ONLY | {"invert_sigmas": _OFF, "stochastic_sampling": _OFF},
        needed={},
    ),
    "unipc": _Scheduler(
        "UniPCMultistepScheduler",
        shift="flow_shift",
        only={
            **_ONLY,
            "solver_order": (2,),
            "solver_type": ("bh2",),
            "solver_p": (None,),
            "predict_x0": (True,),
            "lower_order_final": (True,),
            "disable_corrector": ([],),
            "final_sigmas_type": ("zero",),
            "thresholding": _OFF,
        },
        needed={"prediction_type": ("epsilon", "flow_prediction"), "use_flow_sigmas": (False, True)},
    ),
}
_BY_SIZE = {
    "use_dynamic_shifting": False,
    "base_shift": 0.5,
    "max_shift": 1.15,
    "base_image_seq_len": 256,
    "max_image_seq_len": 4096,
}


def read_scheduler(given: Options) -> tuple[Keys, list[str]]:
    """Our keys, and the options that sampling will not follow. Training needs none of them."""
    sampler = next((name for name, one in _BY_SAMPLER.items() if one.name == given.get(CLASS)), None)
    if sampler is None:
        return {}, [shown(CLASS, given.get(CLASS))]
    scheduler = _BY_SAMPLER[sampler]
    options = with_defaults(given, _BY_SIZE | {scheduler.shift: 1.0})
    keys = {
        "sampler": sampler,
        "flow_shift": options[scheduler.shift],
        "time_shift": options["use_dynamic_shifting"],
        "base_shift": options["base_shift"],
        "max_shift": options["max_shift"],
        "shift_token_range": [options["base_image_seq_len"], options["max_image_seq_len"]],
    }
    defaults = {name: default for name, (default, _) in scheduler.needed.items()}
    only = scheduler.only | {name: (value,) for name, (_, value) in scheduler.needed.items()}
    return keys, list(other_than(defaults | given, only))


def write_scheduler(keys: Keys) -> Options:
    scheduler = _BY_SAMPLER[keys["sampler"]]
    options = {
        CLASS: scheduler.name,
        **WRITTEN_FOR,
        **{name: value for name, (_, value) in scheduler.needed.items()},
        scheduler.shift: keys["flow_shift"],
        "use_dynamic_shifting": keys["time_shift"],
    }
    if keys["sampler"] == "unipc" and not keys["time_shift"]:  # diffusers would warn of the rest
        return options
    fewest, most = keys["shift_token_range"]
    shifts = {name: keys[name] for name in ("base_shift", "max_shift")}
    return options | shifts | {"base_image_seq_len": fewest, "max_image_seq_len": most}
