"""Small folders, clips and TFRecords, and the batches that a run makes of them."""

import struct
import types
from fractions import Fraction

import numpy as np

from maxtrain.data.readers.records import masked_crc
from tests.support import tiny

_MICRO = {
    "base_emb_dim": 16,
    "base_num_query_heads": 2,
    "head_dim": 8,
    "base_mlp_dim": 16,
    "base_num_decoder_layers": 1,
    "latent_channels": 3,
    "vae_spatial_factor": 2,
    "text_dim": 6,
    "time_embedding_dim": 8,
    "max_sequence_length": 4,
    "resolution": 16,
    "dtype": "float32",
    "attention": "dot_product",
    "enable_tensorboard": False,
}


def flux(**keys):
    """A token is 4 by 4 pixels."""
    own = {"model_name": "flux-schnell", "num_single_layers": 0, "pooled_text_dim": 5}
    return tiny(**_MICRO | own | keys)


def wan(**keys):
    return tiny(**_MICRO | {"model_name": "wan2.1-1.3b", "num_frames": 9} | keys)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def write_pictures(folder, sides):
    """`0.png`, `1.png` and so on, of these heights and widths, each with its caption."""
    from PIL import Image

    folder.mkdir(exist_ok=True)
    for number, (height, width) in enumerate(sides):
        Image.fromarray(noise(number, height, width)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"picture {number}")
    return folder


def write_clip(path, frames, rate=16, milliseconds=None, rotation=0):
    """Without loss. `milliseconds` gives each frame's time, for a rate that varies."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate, options={"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = milliseconds[number] if milliseconds else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def serialized(values, listed=False):
    """A TensorProto, written out by the wire format. `listed` puts the values in their type's own field."""
    kind = {"float32": 1, "bfloat16": 14, "float16": 19}[values.dtype.name]
    shape = b"".join(_field(2, b"\x08" + _varint(size)) for size in values.shape)
    if not listed:
        content = _field(4, values.tobytes())
    elif kind == 1:
        content = _field(5, values.tobytes())
    else:
        content = _field(13, b"".join(map(_varint, values.view(np.uint16).ravel().tolist())))
    return b"\x08" + _varint(kind) + _field(2, shape) + content


def write_records(path, records):
    """Each is a dict of arrays and integers."""
    with open(path, "wb") as file:
        for record in records:
            entries = b""
            for name, value in record.items():
                if isinstance(value, int):
                    feature = _field(3, _field(1, _varint(value)))
                else:
                    feature = _field(1, _field(1, serialized(value)))
                entries += _field(1, _field(1, name.encode()) + _field(2, feature))
            content = _field(1, entries)
            length = struct.pack("<Q", len(content))
            file.write(length + masked_crc(length) + content + masked_crc(content))
    return path


def wan_record(seed, size=(3, 8, 8), length=4):
    random = np.random.default_rng(seed)
    return {
        "latents": random.standard_normal((3, *size), np.float32),
        "encoder_hidden_states": random.standard_normal((length, 6), np.float32),
    }


def open_data(config, evaluation=False):
    from maxtrain.training.latent_data import LatentData

    return LatentData(config, evaluation)


def read_steps(data, size, rows=None, position=None, most=100):
    """A host's rows of each step, each with the position after it."""
    layout = types.SimpleNamespace(size=size, local_rows=rows or range(size))
    feed = data.open_feed(None, layout, position)
    steps = []
    try:
        while len(steps) < most and (step := feed.read())[0] is not None:
            steps.append(step)
    finally:
        feed.close()
    return steps


def first_batch(config, size):
    """In the order of the files."""
    return next(open_data(config, evaluation=True).evaluation_batches(None, size, range(size)))
