"""Brings a cache up to date with its original files. One encoder is in memory at a time."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from tqdm import tqdm

from maxtrain.api import Config
from maxtrain.data.latents.buckets import Buckets
from maxtrain.data.latents.cache import Cache, CachedLatents, Contents, Entry, Recipe
from maxtrain.data.latents.dataset import Caption, Skipped, check_finite, describe_skipped, digest_of
from maxtrain.data.latents.originals import Original
from maxtrain.data.latents.pixels import Unusable, read_pixels
from maxtrain.data.latents.sizes import Geometry, Size
from maxtrain.diffusion.encoders.choice import autoencoder_for, identify_encoders, text_encoder_for
from maxtrain.errors import DataError
from maxtrain.runtime import process

# Goes through the files anew at each call, since a table's are too many to hold.
Originals = Callable[[], Iterable[Original | Skipped]]
Item = TypeVar("Item")
_CAPTIONS_AT_ONCE = 8
_UNKNOWN = Size(0, 0, 0)


def recipe_for(config: Config) -> Recipe:
    frames, height, width = Geometry.of(config).pixels
    keys = {"height": height, "width": width, "num_frames": frames, "patch_size": list(config.patch_size)}
    keys |= {key: config[key] for key in ("size_buckets", "max_sequence_length", "dtype")}
    if frames > 1:
        keys["fps"] = config.fps
    return Recipe(identify_encoders(config), config.encoders_path, keys)


def update_cache(config: Config, cache: Cache, source: str, originals: Originals) -> CachedLatents:
    """Encodes what the cache lacks. All processes of a job call this."""
    before = cache.read_contents()
    entries, skipped = take_stock(originals(), before.entries if before else [])
    sizes = {entry.digest: entry.size for entry in before.entries} if before else {}

    unusable: dict[str, str] = {}
    digests = {entry.name: entry.digest for entry in entries}
    for missing in _in_shares(set(digests.values()), cache, "latents"):
        missing -= unusable.keys()
        to_encode = {name: digest for name, digest in digests.items() if digest in missing}
        unusable |= _encode_files(config, cache, originals, to_encode)
    skipped += [Skipped(entry.name, unusable[entry.digest]) for entry in entries if entry.digest in unusable]
    entries = [entry for entry in entries if entry.digest not in unusable]
    if not entries:
        raise DataError(
            f"{source} has no picture or clip with a caption. {describe_skipped(skipped)}".strip()
        )

    captions = {digest_of(caption): caption for entry in entries for caption in ("", *entry.captions)}
    for missing in _in_shares(set(captions), cache, "text"):
        _encode_captions(config, cache, [captions[digest] for digest in sorted(missing)])

    for digest in {entry.digest for entry in entries} - sizes.keys():
        sizes[digest] = Size(*cache.read_latents(digest).shape[1:])
    entries = [entry._replace(size=sizes[entry.digest]) for entry in entries]
    contents = Contents(source, (config.image_column, config.caption_column), entries, sorted(skipped))
    cache.write_contents(contents)
    return CachedLatents(cache, contents)


def take_stock(
    originals: Iterable[Original | Skipped], known: Iterable[Entry]
) -> tuple[list[Entry], list[Skipped]]:
    """An entry for each file, still without its size. Only files that are not as `known` are read."""
    digests = {(entry.name, entry.stamp): entry.digest for entry in known if entry.stamp}
    entries, skipped = [], []
    for original in _with_bar(originals, "checking", "file", delay=2):
        if isinstance(original, Skipped):
            skipped.append(original)
            continue
        try:
            stamp = original.stamp()
            digest = digests.get((original.name, stamp)) or original.digest()
        except OSError as error:
            skipped.append(Skipped(original.name, f"it cannot be read: {error.strerror or error}"))
        else:
            entries.append(Entry(original.name, stamp, digest, original.captions, _UNKNOWN))
    return entries, skipped


def _in_shares(digests: set[str], cache: Cache, kind: str) -> Iterator[set[str]]:
    """What this process must encode: first its share, and then what the others' shares have not given it.

    That is nothing if all have one cache, and the rest if each host has its own.
    """
    rank, count = process.place()
    if count > 1:
        yield {digest for digest in digests - cache.stored(kind) if int(digest, 16) % count == rank}
        process.gather(None)
    yield digests - cache.stored(kind)


def _encode_files(
    config: Config, cache: Cache, originals: Originals, digests: Mapping[str, str]
) -> dict[str, str]:
    """Encodes the files of these names. Returns, by digest, why some are unusable."""
    left = set(digests.values())
    if not left:
        return {}
    buckets = Buckets.of(config)
    autoencoder = None  # A file that is unusable at every start does not load it.
    unusable = {}
    chosen = (one for one in originals() if isinstance(one, Original) and digests.get(one.name) in left)
    for original in _with_bar(chosen, "encoding pictures", "file", total=len(left)):
        digest = digests[original.name]
        left.remove(digest)
        try:
            with original.open() as file:
                pixels = read_pixels(file, buckets, config.fps)
        except Unusable as reason:
            unusable[digest] = str(reason)
            continue
        autoencoder = autoencoder or autoencoder_for(config)
        (latents,) = autoencoder.encode(pixels[None])
        check_finite(original.name, latents)
        cache.write_latents(digest, latents)
    return unusable


def _encode_captions(config: Config, cache: Cache, captions: list[str]) -> None:
    if not captions:
        return
    encoded = _with_bar(encode_captions(config, captions), "encoding captions", "caption", len(captions))
    for caption, one in zip(captions, encoded, strict=True):
        cache.write_caption(caption, one)


def encode_captions(config: Config, captions: list[str]) -> Iterator[Caption]:
    encoder = text_encoder_for(config)
    for first in range(0, len(captions), _CAPTIONS_AT_ONCE):
        some = captions[first : first + _CAPTIONS_AT_ONCE]
        text, pooled = encoder.encode(some, config.max_sequence_length)
        for row, caption in enumerate(some):
            encoded = Caption(text[row], None if pooled is None else pooled[row])
            check_finite(f"the caption {caption!r:.80}", *encoded)
            yield encoded


def _with_bar(
    items: Iterable[Item], job: str, unit: str, total: int | None = None, delay: float = 0
) -> Iterable[Item]:
    """Encoding can take hours, so a log gets the bar too, but seldom."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        items, job, total, unit=unit, mininterval=interval, delay=delay, disable=not process.is_leader()
    )
