"""The learning rate at each step. It is an input of the compiled step, so changing it compiles nothing."""

import math

from ml_collections import FrozenConfigDict


def learning_rate(config: FrozenConfigDict, step: int) -> float:
    length = config.learning_rate_schedule_steps if config.learning_rate_schedule_steps > 0 else config.steps

    def share(fraction: float) -> int:
        return int(length * fraction + 1e-9)  # 100 * 0.29 is a hair under 29

    if step >= length:
        return 0.0
    warmup = share(config.warmup_steps_fraction)
    if step < warmup:
        return config.learning_rate * step / warmup
    wsd = config.lr_schedule_type == "wsd"
    decay = share(config.wsd_decay_steps_fraction) if wsd else length - warmup
    if step < length - decay:
        return config.learning_rate
    done = (step - (length - decay)) / (decay - 1) if decay > 1 else 1.0
    left = 1 - done if wsd and config.wsd_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.learning_rate * (left + (1 - left) * config.learning_rate_final_fraction)
