"""Time small jobs against another checkout, and two of them against a pretrained ResNet-18.

Each run is a new process with an empty compilation cache. `--data-dir` contains the directories
`flowers` and `steel`.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from experiments.benchmarks import job_data
from experiments.benchmarks.timing import (
    get_benchmark_path,
    make_cache_environment,
    write_benchmark,
)
from experiments.benchmarks.versions import compare_checkouts
from experiments.benchmarks.whole_run import measure_process, measure_run
from experiments.common import build_parser

# These run in the other checkout too, so they may use only names that every release has.
SCRIPT_HEADER = """
import json, statistics, sys, time, jax, numpy as np, sufl_jax as sufl
def time_later_calls(function, count):
    times = []
    for _ in range(1 + count):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    print(json.dumps({"seconds": float(f"{statistics.median(times[1:]):.3g}")}))
key = jax.random.key(0)
"""
SECOND_FIT = """
data = sufl.data.load("digits")
time_later_calls(lambda: sufl.fit_model(key, data.x_train, data.y_train), 1)
"""
EXTRACTION = """
count, side, patch_size, filter_count = map(int, sys.argv[1:])
images = np.random.default_rng(0).integers(256, size=(count, side, side), dtype="u1")
options = {"patch_size": patch_size, "num_filters": filter_count, "num_patches": 1000}
layer = sufl.fit_layer(key, images, learner="random", **options)
time_later_calls(lambda: sufl.extract_features(layer, images), 5)
"""
# Image count, image side, patch side and filter count.
EXTRACTION_SHAPES = (4096, 28, 5, 50), (4096, 28, 6, 100), (512, 64, 8, 100), (128, 96, 12, 100)
EXTRACTION_SHAPES += ((32, 96, 12, 800),)


def measure_script(script, *arguments, checkout):
    command = [sys.executable, "-c", SCRIPT_HEADER + script, *map(str, arguments)]
    return json.loads(
        subprocess.check_output(command, cwd=checkout, env=make_cache_environment(""))
    )


def plan_jobs(args, directory):
    """Write the inputs to `directory`; return each job's function of a checkout, and its rounds."""
    fashion = job_data.write_subset(directory / "fashion.npz", "fashion-mnist", args.fashion_dir)
    glyphs = job_data.write_glyphs(directory / "glyphs.npz", args.fonts)
    table = job_data.write_table(directory / "table.csv")
    sources = {"steel": Path(args.data_dir, "steel"), "flowers": Path(args.data_dir, "flowers")}
    sources |= {"5,000 Fashion-MNIST images": fashion, "100 classes of glyphs": glyphs}
    recordings = job_data.write_recordings(directory / "recordings")
    jobs = {
        "digits": (partial(measure_run, "digits", None), args.rounds),
        "digits, second fit": (partial(measure_script, SECOND_FIT), args.rounds),
        "table": (partial(measure_run, table, None, "--label", "label"), args.rounds),
        "40 recordings": (partial(measure_run, recordings, None), args.rounds),
    }
    jobs |= {
        name: (partial(measure_run, path.resolve(), None), 1) for name, path in sources.items()
    }
    for shape in EXTRACTION_SHAPES:
        name = "extraction from {} gray images of side {}, patch side {}, K={}".format(*shape)
        jobs[name] = partial(measure_script, EXTRACTION, *shape), args.rounds
    return jobs


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--fashion-dir", help="a local copy of Fashion-MNIST")
    parser.add_argument("--fonts", nargs="+", required=True, help="CJK font files, for the glyphs")
    parser.add_argument("--rounds", type=int, default=3, help="of the jobs that take seconds")
    parser.add_argument("--only", default="", help="a regular expression for the jobs to repeat")
    args = parser.parse_args()
    path = get_benchmark_path(args.results, "small-jobs")
    results = json.loads(path.read_text())["results"] if args.only else {}
    with tempfile.TemporaryDirectory() as directory:
        for name, (run, rounds) in plan_jobs(args, Path(directory)).items():
            if not re.search(args.only, name):
                continue
            results[name] = compare_checkouts(run, args.other, rounds)
            if name in ("steel", "flowers"):
                peer = measure_process("experiments.resnet", Path(args.data_dir, name))
                speedup = round(peer["seconds"] / results[name]["sufl"]["seconds"], 2)
                results[name] |= {"ResNet-18": peer, "speedup over ResNet-18": speedup}
            print(name, results[name], file=sys.stderr)
    write_benchmark(args.results, "small-jobs", results)
