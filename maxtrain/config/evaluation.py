"""What an evaluation measures: the loss, tasks, or both. A diffusion model may be sampled too."""

from maxtrain.api import Config
from maxtrain.config.schema import changed_keys
from maxtrain.models.registry import is_diffusion

_ASK_FOR_A_LOSS = {
    "eval_dataset_path",
    "eval_dataset_name",
    "eval_split",
    "eval_data_columns",
    "eval_steps",
    "hf_eval_files",
}


def measures_loss(config: Config) -> bool:
    """Beside tasks, it does only if some key speaks of the data to measure it on."""
    return not config.tasks or bool(_ASK_FOR_A_LOSS.intersection(changed_keys(config)))


def measures_loss_in_training(config: Config) -> bool:
    return config.eval_interval > 0 and measures_loss(config)


def runs_tasks_in_training(config: Config) -> bool:
    return config.eval_interval > 0 and bool(config.tasks)


def sample_interval(config: Config) -> int:
    """The steps between samples in training, or 0. Unless it is set, a prompt is what asks for them."""
    if not is_diffusion(config.decoder_block):
        return 0
    if config.sample_interval == 0 and {"prompt", "prompts_file"}.intersection(changed_keys(config)):
        return max(config.eval_interval, 0)
    return max(config.sample_interval, 0)
