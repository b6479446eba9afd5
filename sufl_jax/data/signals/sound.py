"""Read audio files with libsndfile, which opens a truncated file without an error."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sufl_jax.runtime import memory

EXTENSIONS = (
    ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf",
    ".w64", ".rf64", ".sph",
)  # fmt: skip
SIZE_MISMATCH = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
STREAMED_SIZE = 0x7F000000  # a writer that cannot seek declares at least this many bytes
UNKNOWN_FRAME_COUNT = 2**63 - 1


def read_sound(path: Path) -> tuple[Float[np.ndarray, "T C"], float]:
    """Return the samples of the audio file `path` in -1..1, and its sampling rate in Hz."""
    import soundfile

    with path.open("rb") as file, soundfile.SoundFile(file) as sound:
        for declared, actual in SIZE_MISMATCH.findall(sound.extra_info):
            if 1.01 * int(actual) < int(declared) < STREAMED_SIZE:
                raise ValueError(f"the file is truncated, with {actual} of {declared} bytes")
        if not sound.frames:
            raise ValueError(
                f"the header declares 0 frames in {path.stat().st_size} bytes; if the recorder "
                "was interrupted, re-encode the file"
            )
        sound.seekable = lambda: False  # soundfile's seek after a read fails at a stream's end
        if sound.frames == UNKNOWN_FRAME_COUNT:
            chunks = [np.zeros((0, sound.channels), np.float32)]
            while len(chunk := sound.read(2**18, "float32", always_2d=True)):
                chunks.append(chunk)
            return memory.concatenate_rows(chunks), float(sound.samplerate)
        values = memory.allocate_array((sound.frames, sound.channels), np.float32)
        frame_count = sum(len(sound.read(out=chunk)) for chunk in memory.iterate_chunks(values))
        if frame_count < sound.frames * (0.9 if sound.format == "MP3" else 1):  # MP3 estimates
            raise ValueError(f"the file is truncated, with {frame_count} of {sound.frames} frames")
        return values[:frame_count], float(sound.samplerate)
