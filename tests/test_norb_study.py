import itertools

import formats
import numpy as np
import pytest
from scipy import ndimage

from experiments.norb_instances import infer_instances, load_instances


def render_objects(rng, azimuths):
    """Return shuffled images of two random textures at two elevations, and their instances."""
    images, instances = [], []
    for instance in range(2):
        texture = ndimage.gaussian_filter(rng.normal(size=(96, 96)), 2) > 0
        for azimuth, compression in itertools.product(azimuths, (1.0, 1.04)):
            rotated = ndimage.rotate(100.0 + 60 * texture, azimuth, reshape=False, order=1)
            view = ndimage.affine_transform(rotated, [compression, 1], [48 - 48 * compression, 0])
            images += [gain * view for gain in (0.5, 0.9, 1.0, 1.1, 1.2, 1.3)]
            instances += [instance] * 6
    order = rng.permutation(len(images))
    noisy = np.array(images)[order] + rng.normal(size=(len(images), 96, 96))
    return noisy.clip(0, 255).astype(np.uint8), np.array(instances)[order]


def test_inferred_instances_match_generated_objects(rng):
    images, expected = render_objects(rng, range(0, 360, 20))
    inferred = infer_instances(images, elevation_count=2)
    assert np.array_equal(inferred, expected) or np.array_equal(inferred, 1 - expected)


def test_inference_rejects_missing_azimuths(rng):
    images, _ = render_objects(rng, range(0, 60, 20))
    with pytest.raises(ValueError, match="expected 18 azimuths per instance"):
        infer_instances(images, elevation_count=2)


@pytest.mark.parametrize("extension", ["", ".gz"])
def test_official_info_file_replaces_inference(tmp_path, extension):
    info = np.zeros((5, 4), "<i4")
    info[:, 0] = [8, 4, 9, 6, 7]
    path = tmp_path / f"{formats.NORB_PREFIXES[0]}-info.mat{extension}"
    formats.write_file(path, formats.encode_norb(info))
    instances, source = load_instances(tmp_path, None, np.arange(5), tmp_path)
    assert (instances.tolist(), source) == ([3, 0, 4, 1, 2], "official")
