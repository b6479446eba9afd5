"""Compare the SVM with LinearSVC on pooled CIFAR-10 features, including compilation time."""

import statistics

import jax
import numpy as np

import sufl_jax as sufl
from experiments.benchmarks.baseline import make_linear_svc
from experiments.benchmarks.timing import compute_speedups, round_values, time_call, write_benchmark
from experiments.common import build_parser

C = 0.002


def compare_svms(train, y_train, test, y_test):
    def time_cold_fit():
        jax.clear_caches()
        return time_call(lambda: sufl.fit_svm(train, y_train, C=C))[0]

    cold = statistics.median(time_cold_fit() for _ in range(3))
    warm, svm = time_call(lambda: sufl.fit_svm(train, y_train, C=C))
    baseline_seconds, baseline = time_call(lambda: make_linear_svc(C).fit(train, y_train))
    seconds = {"sufl": cold, "LinearSVC": baseline_seconds}
    accuracy = {
        "sufl": float(np.mean(sufl.predict(svm, test) == y_test)),
        "LinearSVC": baseline.score(test, y_test),
    }
    return {
        "seconds": round_values(seconds | {"sufl, compiled": warm}),
        "speedup": compute_speedups(seconds),
        "accuracy": accuracy,
    }


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    data = sufl.data.load("cifar10", args.data_dir)
    layer = sufl.fit_layer(jax.random.key(0), data.x_train, num_filters=100)
    train, test = (np.asarray(sufl.extract_features(layer, x)) for x in (data.x_train, data.x_test))
    results = {
        f"{n}×400": compare_svms(train[:n], data.y_train[:n], test, data.y_test)
        for n in (2_000, 50_000)
    }
    write_benchmark(args.results, "svm", results)
