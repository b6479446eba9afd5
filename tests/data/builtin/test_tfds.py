import numpy as np
import pytest
from PIL import Image

from sufl_jax.data import load


@pytest.mark.parametrize(
    ("splits", "train", "test", "unlabeled"),
    [  # images from 6 on have no label
        ({"train": [0, 1, 2, 3], "test": [4, 5]}, [0, 1, 2, 3], [4, 5], []),
        ({"train": [0, 6], "valid": [1], "test": [2, 8], "unlabelled": [7]}, [0, 1], [2], [6, 7]),
        ({"train": [0], "valid": [1], "test": [6], "unlabeled": [7]}, [0], [1], [7]),
    ],
)
def test_local_builder_splits_are_read(tmp_path, rng, monkeypatch, splits, train, test, unlabeled):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    images = rng.integers(0, 256, (9, 8, 8, 3), np.uint8)

    class Tiny:
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["even", "odd"])
            features = {"image": tfds.features.Image(shape=(8, 8, 3)), "label_category": label}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {name: self._generate_examples(indices) for name, indices in splits.items()}

        def _generate_examples(self, indices):
            for n in indices:
                label = n % 2 if n < 6 else -1
                yield n, {"image": Image.fromarray(images[n]), "label_category": label}

    name = f"tiny{len(splits)}{len(train)}"  # a name can be registered only once
    builder = type(name.title(), (Tiny, tfds.core.GeneratorBasedBuilder), {"__module__": __name__})
    builder(data_dir=tmp_path, file_format="array_record").download_and_prepare()
    data = load(f"tfds:{name}", tmp_path)
    for x, y, indices in [(*data[:2], train), (*data[2:4], test)]:
        expected = {images[n].tobytes(): ["even", "odd"][n % 2] for n in indices}
        assert dict(zip(map(np.ndarray.tobytes, x), y, strict=True)) == expected
    extra = [] if data.x_unlabeled is None else data.x_unlabeled
    assert sorted(x.tobytes() for x in extra) == sorted(images[n].tobytes() for n in unlabeled)
    with pytest.raises(ValueError, match=f"could not read {name}"):
        load(f"tfds:{name}", tmp_path / "elsewhere")


def test_both_stereo_views_are_read_and_tfrecord_error_has_a_remedy(tmp_path, rng, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    pairs = rng.integers(0, 256, (1, 2, 8, 8), np.uint8)

    class StereoPairs(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {name: tfds.features.Image(shape=(8, 8, 1)) for name in ("image", "image2")}
            features["label"] = tfds.features.ClassLabel(names=["car"])
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            left, right = map(Image.fromarray, pairs[0])
            yield 0, {"image": left, "image2": right, "label": 0}

    StereoPairs(data_dir=tmp_path, file_format="array_record").download_and_prepare()
    data = load("tfds:stereo_pairs", tmp_path, split=False)
    assert np.array_equal(data.x_train, pairs.reshape(2, 8, 8, 1))
    assert data.y_train.tolist() == ["car", "car"]
    data = load("tfds:stereo_pairs", tmp_path, split=False, stereo=True)
    assert np.array_equal(data.x_train, np.moveaxis(pairs, 1, -1))
    info = next(tmp_path.rglob("dataset_info.json"))
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(ValueError, match="set TFDS_DATA_DIR"):
        load("tfds:stereo_pairs", tmp_path)
