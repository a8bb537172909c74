"""Samples pictures or clips from the weights in training, for TensorBoard and the run's `samples/` folder."""

from collections.abc import Callable
from typing import Any

from etils import epath
from jax.sharding import Mesh

from maxtrain.api import Config, TrainState, Weights
from maxtrain.config.building import blueprint_for
from maxtrain.config.evaluation import sample_interval
from maxtrain.diffusion.encoders.choice import autoencoder_for, text_encoder_for
from maxtrain.diffusion.encoders.interface import Latents
from maxtrain.diffusion.sampling.denoiser import Denoiser, decoded
from maxtrain.diffusion.sampling.output import check_installed
from maxtrain.diffusion.sampling.pictures import FORMATS, grid
from maxtrain.diffusion.sampling.request import Request
from maxtrain.errors import CheckpointError, Diverged
from maxtrain.models.summary import format_summary
from maxtrain.runtime import process
from maxtrain.runtime.paths import replace_file
from maxtrain.training.callbacks.evaluation import Periodic
from maxtrain.training.callbacks.metrics import MetricsWriter
from maxtrain.training.callbacks.tensorboard import Picture
from maxtrain.training.evaluation import CutShort

_LONGEST_TAG = 60  # characters of a prompt


class Samples:
    """The same prompts and noise at every step. Make this before the weights are read.

    The text encoder then has the memory to itself, and is freed at once.
    """

    def __init__(self, config: Config, mesh: Mesh):
        self.interval = sample_interval(config)
        self.use_ema: bool = config.use_ema
        self.ending = ".gif" if config.num_frames > 1 else ".png"  # TensorBoard shows both as images.
        check_installed(self.ending, "Or set sample_interval=-1.")
        request = Request(config)
        process.say(format_summary({"samples": f"every {self.interval} steps, {request.describe()}"}))
        for notice in request.notices():
            process.warn(notice)
        self._request = request
        self._fps: float = config.fps
        self._texts = request.encode(text_encoder_for(config))
        self._autoencoder = autoencoder_for(config)
        self._denoiser = Denoiser(blueprint_for(config, mesh), request, config.per_device_batch_size)

    def latents(self, weights: Weights, after_step: Callable[[], None]) -> Latents:
        return self._denoiser(weights, self._texts, after_step)

    def pictures(self, latents: Latents) -> dict[str, Picture]:
        """By prompt's number, a grid of its samples."""
        request = self._request
        pictures = {}
        for number, prompt in enumerate(request.prompts):
            own = latents[number * request.per_prompt : (number + 1) * request.per_prompt]
            clip = grid(list(decoded(self._autoencoder, own)))
            content = FORMATS[self.ending].encode(clip, self._fps)
            pictures[f"samples/{number}: {prompt[:_LONGEST_TAG]}"] = Picture(content, *clip.shape[1:3])
        return pictures


class PeriodicSamples(Periodic):
    """Only the leader has `metrics`, and only it decodes and writes."""

    def __init__(
        self,
        samples: Samples,
        folder: epath.Path,
        metrics: MetricsWriter | None,
        is_stopping: Callable[[], bool],
    ):
        super().__init__(samples.interval, samples.use_ema)
        self._samples = samples
        self._folder = folder
        self._metrics = metrics
        self._is_stopping = is_stopping

    def on_state(self, step: int, state: TrainState, position: Any) -> None:
        try:
            latents = self._samples.latents(self.weights_of(state), self._poll)
            if self._metrics:
                pictures = self._samples.pictures(latents)
                self._metrics.add_pictures(step, pictures)
                for number, picture in enumerate(pictures.values()):
                    name = f"step_{step:06}_prompt_{number}{self._samples.ending}"
                    replace_file(self._folder / name, picture.content)
        except CutShort:
            process.warn(f"The samples after step {step} were cut short, and are not written.")
        except (Diverged, CheckpointError, OSError) as error:
            process.warn(f"The samples after step {step} are not written. {error}")

    def _poll(self) -> None:
        if any(process.gather(self._is_stopping())):
            raise CutShort
