"""A pipeline's config files, to our keys, without JAX. What we do not implement is refused."""

import contextlib
from collections.abc import Iterator

from absl import logging

from maxtrain.checkpoints.diffusers.folder import MODEL_INDEX, PipelineFolder
from maxtrain.checkpoints.diffusers.forms import FORMS, DiffusersForm
from maxtrain.checkpoints.diffusers.options import (
    CLASS,
    WRITTEN_FOR,
    Keys,
    Options,
    other_than,
    refuse,
    shown,
    with_defaults,
)
from maxtrain.checkpoints.diffusers.scheduler import SCHEDULER_CONFIG, read_scheduler
from maxtrain.checkpoints.huggingface.files import CONFIG
from maxtrain.errors import ConfigError, first_few
from maxtrain.runtime.paths import absolute

# With no autoencoder to say how pixels become tokens, an export keeps these keys in the transformer's config.
OWN_OPTION = "_maxtrain"
LATENT_KEYS = ("latent_channels", "patch_size", "vae_spatial_factor", "vae_temporal_factor")
# WAN 2.2 has a second transformer for low noise, or a noise level for each token.
_PIPELINE_ONLY = {
    "transformer_2": ([None, None], None),
    "boundary_ratio": (None,),
    "expand_timesteps": (False, None),
}
# For some family, diffusers has no option for these.
_FIXED_KEYS = (
    "base_mlp_dim",
    "normalization_layer_epsilon",
    "rope_axes_dims",
    "rope_max_timescale",
    "time_embedding_dim",
)
_CHANNELS = ("in_channels", "out_channels")


def pipeline_keys(folder: PipelineFolder) -> Keys:
    """The architecture, the scheduler's keys, and where the encoders are."""
    form = form_of(folder)
    with _naming(folder, folder.transformer):
        given = folder.config(folder.transformer)
        keys = read_transformer(form, given)
    known = {*form.options, *form.only, *form.idle, *_CHANNELS}
    if unknown := [shown(name, given[name]) for name in given if name not in known and name[:1] != "_"]:
        _warn(folder, "diffusers does not apply these options of %s, so neither do we: %s.", unknown)
    if folder.has("vae"):
        keys |= _latent_keys(folder, form, keys)
    if folder.has("scheduler", SCHEDULER_CONFIG):
        with _naming(folder, "scheduler", SCHEDULER_CONFIG):
            of_sampling, unfollowed = read_scheduler(folder.config("scheduler", SCHEDULER_CONFIG))
        if unfollowed:
            _warn(
                folder, "Sampling and exports leave out these options of the scheduler in %s: %s.", unfollowed
            )
        keys |= of_sampling
    return keys | encoder_keys(folder)


def lacks_encoders(folder: PipelineFolder) -> bool:
    """An export of ours that has none was trained with the built-in ones."""
    return not encoder_keys(folder) and OWN_OPTION not in folder.config(folder.transformer)


def encoder_keys(folder: PipelineFolder) -> Keys:
    """They name this very folder, from anywhere and at any later time. Empty if it has no encoders."""
    if not (folder.lists("vae") or folder.lists("text_encoder")):
        return {}
    commit = folder.files.commit()
    name = folder.files.hf_model
    return {"encoders_path": name if commit else str(absolute(name)), "encoders_revision": commit}


def form_of(folder: PipelineFolder) -> DiffusersForm:
    if folder.index:
        pipelines = [name for form in FORMS.values() for name in form.pipelines]
        with _naming(folder, "", MODEL_INDEX):
            _check_class(folder.index, pipelines)
            refuse([f"{option} is not implemented" for option in other_than(folder.index, _PIPELINE_ONLY)])
    forms = {form.transformer: form for form in FORMS.values()}
    with _naming(folder, folder.transformer):
        given = folder.config(folder.transformer)
        _check_class(given, list(forms))
    return forms[given[CLASS]]


def read_transformer(form: DiffusersForm, given: Options) -> Keys:
    """The architecture. The keys that the other parts would bring have the published models' values."""
    refuse([f"{option} is not implemented" for option in other_than(given, form.only)])
    options = with_defaults(given, {option: default for option, (_, default) in form.options.items()})
    keys = {key: options[option] for option, (key, _) in form.options.items()}
    keys |= form.read(given, keys)
    inputs = (form.write(keys) | options)["in_channels"]
    if given.get("out_channels") not in (None, inputs):
        raise ConfigError(
            f"{shown('out_channels', given['out_channels'])} differs from in_channels={inputs}, "
            "as in a model that also reads a picture or a mask, which is not implemented"
        )
    own = given.get(OWN_OPTION)
    if isinstance(own, dict):
        keys |= {key: own[key] for key in LATENT_KEYS if key in own}
    width = keys["base_num_query_heads"] * keys["head_dim"]
    return keys | {"decoder_block": form.family, "base_emb_dim": width}


def transformer_options(form: DiffusersForm, keys: Keys, in_pipeline: bool) -> Options:
    """Its config.json. A model that diffusers would build in another way is refused."""
    options = {option: keys[key] for option, (key, _) in form.options.items()} | form.write(keys)
    built = read_transformer(form, options)
    fixed = [*_FIXED_KEYS, "patch_size"] if in_pipeline else _FIXED_KEYS
    if other := [f"{key}={keys[key]} (it has {built[key]})" for key in fixed if keys[key] != built[key]]:
        raise ConfigError(f"diffusers' {form.transformer} cannot have {', '.join(other)}.")
    return {CLASS: form.transformer, **WRITTEN_FOR, **options}


def _latent_keys(folder: PipelineFolder, form: DiffusersForm, of_transformer: Keys) -> Keys:
    with _naming(folder, "vae"):
        keys = form.read_autoencoder(folder.config("vae"))
        if form.write(of_transformer | keys) != form.write(of_transformer):
            raise ConfigError(
                f"the latents have {keys['latent_channels']} channels, which do not fill the transformer's "
                "in_channels"
            )
    return keys


def _check_class(given: Options, implemented: list[str]) -> None:
    if given.get(CLASS) not in implemented:
        raise ConfigError(f"{shown(CLASS, given.get(CLASS))} is not one of {', '.join(implemented)}")


@contextlib.contextmanager
def _naming(folder: PipelineFolder, part: str, name: str = CONFIG) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            f"hf_model={folder.files.hf_model}: in {folder.path(part, name)}, {error}."
        ) from None


def _warn(folder: PipelineFolder, message: str, options: list[str]) -> None:
    logging.warning(message, folder.files.hf_model, first_few(options, 10))
