"""The image baseline: a frozen ResNet-18 pretrained on ImageNet, with logistic regression."""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def extract_features(paths):
    """Return the pooled last feature map of each image's 224×224 center crop."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x, kernel, norm, stride=1):
        kernel = weights[f"{kernel}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    def apply_network(x):
        x = functional.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            downsamples = f"{block}.downsample.0.weight" in weights
            y = convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + downsamples).relu()
            if downsamples:
                x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = (x + convolve(y, f"{block}.conv2", f"{block}.bn2")).relu()
        return x.mean((2, 3))

    def read_image(path):
        pixels = np.float32(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)))
        return torch.from_numpy((pixels / 255 - MEAN) / STD)

    batches = (paths[start : start + 32] for start in range(0, len(paths), 32))
    with torch.inference_mode():
        outputs = [
            apply_network(torch.stack([*map(read_image, batch)]).permute(0, 3, 1, 2))
            for batch in batches
        ]
    return torch.cat(outputs).numpy()


def make_classifier():
    """Return a logistic regression that selects C by cross-validation on its training rows."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return GridSearchCV(pipeline, {"logisticregression__C": [0.003, 0.01, 0.03, 0.1, 1]}, cv=3)


def score_directory(directory):
    """Return the accuracy on every fifth image of `directory`, after a fit to the others."""
    paths = np.array(sorted(Path(directory).glob("*/*.jpg")))
    rows, labels = extract_features(paths), np.array([path.parent.name for path in paths])
    is_test = np.arange(len(paths)) % 5 == 0
    classifier = make_classifier().fit(rows[~is_test], labels[~is_test])
    return classifier.score(rows[is_test], labels[is_test])


if __name__ == "__main__":
    print(score_directory(sys.argv[1]))
