"""Time nativenn beside its peers, and print the results as Markdown."""

import argparse
import compileall
import os
from importlib.metadata import version

import torch
from threadpoolctl import threadpool_limits

import nativenn
from benchmarks import (
    adapters,
    callers,
    contention,
    embeddings,
    estimators,
    gan,
    generation,
    headline,
    layering,
    lengths,
    lengths_training,
    many_cores,
    modules,
    networks,
    onnx_models,
    onnx_shapes,
    operations,
    optimized_files,
    process,
    quantized,
    quantized_accuracy,
    quantized_files,
    quantized_kernels,
    relatives,
    report,
    scaling,
    scan_decoder,
    sequences,
    short_calls,
    speech,
    sweep,
    transformers,
)
from benchmarks.peers import ONNX
from benchmarks.race import race
from benchmarks.report import Figure, spread_of
from nativenn.bench._run import processor_name


def training_targets(title, rows):
    for row, target in zip(rows, (2.6, 4.5, 2, 1.8), strict=True):
        yield Figure(f"`{row.name}` against PyTorch", row.ratio(), least=target)


def prediction_targets(title, rows):
    targets = (ONNX, 1.5), (ONNX, 1.2), (ONNX, 1.1), ("PyTorch", 3)
    for row, (peer, target) in [*zip(rows, targets, strict=True), (rows[0], ("PyTorch", 1.3))]:
        yield Figure(f"`{row.name}` against {peer}", row.ratio(peer), least=target)


def module_targets(title, rows):
    return [Figure(f"{row.name} against PyTorch", row.ratio(), least=2) for row in rows]


def gan_targets(title, rows):
    return [Figure(f"{row.name}, against PyTorch", row.ratio(), least=1.5) for row in rows]


def sequence_targets(title, rows):
    for row, target in zip(rows, (2.5, 1.3, 3), strict=False):
        yield Figure(f"{row.name}, against PyTorch", row.ratio(), least=target)


def spread(mean=None, lowest=None):
    return lambda title, rows: spread_of(title, rows, mean, lowest)


def imported_targets(title, rows):
    yield Figure(
        f"{rows[0].name}: its time over the built-in one's", 1 / rows[0].ratio(), most=1.05
    )


GROUPS = {
    "files": ("ONNX files", onnx_models.workloads, onnx_models.targets),
    "imported": ("An imported network", onnx_models.beside_the_built_in, imported_targets),
    "training": (
        "Training at batch 64, and ResNet-18 on (16, 3, 128, 128)",
        networks.training,
        training_targets,
    ),
    "prediction": ("Prediction at batch 1", networks.prediction, prediction_targets),
    "relatives": ("Other convolutional networks", relatives.workloads, spread()),
    "modules": ("Training the examples of modules", modules.training, module_targets),
    "gan": ("Training a GAN", gan.training, gan_targets),
    "sequences": ("Training on sequences", sequences.training, sequence_targets),
    "sklearn": ("Fitting estimators", estimators.workloads, estimators.targets),
    "transformers": ("Attention, norms and GELU", transformers.kernels, spread(1.2, 0.85)),
    "gemm": ("GEMM", operations.gemms, spread(1.0, 0.85)),
    "conv": ("Convolution", operations.convolutions, spread(1.3, 0.8)),
    "streaming": (
        "Activations, pooling and interpolation",
        operations.activations_and_windows,
        spread(1.3, 0.75),
    ),
    "float64": ("float64", operations.doubles, spread()),
    "conv3d": ("3-D convolution", operations.volumes, spread()),
}
# These time their own work, and return its figures.
MODULES = {
    "layers": layering,
    "lengths": lengths,
    "mixed": lengths_training,
    "scan": scan_decoder,
    "speech": speech,
    "calls": short_calls,
    "sweep": sweep,
    "onnx": onnx_shapes,
    "quantized": quantized,
    "qaccuracy": quantized_accuracy,
    "qfiles": quantized_files,
    "qkernels": quantized_kernels,
    "embeddings": embeddings,
    "lora": adapters,
    "optimized": optimized_files,
    "generation": generation,
    "process": process,
    "contention": contention,
    "callers": callers,
    "cores": many_cores,
}


def counts(text):
    return [int(count) for count in text.split(",")]


def use_threads(count):
    """Give every side so many threads. A session of ONNX Runtime takes them when it is made."""
    nativenn.set_num_threads(count)
    torch.set_num_threads(count)
    threadpool_limits(count, "blas")
    os.environ["OMP_NUM_THREADS"] = str(count)  # for the processes that are started


def main():
    names = [*GROUPS, *MODULES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, help="groups to run")
    parser.add_argument(
        "--threads",
        type=counts,
        default=[2],
        help="for every side (default: 2). A list, such as 1,2,4,8, draws curves",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns of each side (default: 5)")
    parser.add_argument("--chart", metavar="FILE", help="also draw the ratios")
    parser.add_argument("--headline", metavar="FILE", help="also draw the README's dozen ratios")
    args = parser.parse_args()
    if len(args.threads) > 1 and not set(args.only or ()) <= GROUPS.keys():
        parser.error(f"with several counts of threads, --only takes {', '.join(GROUPS)}")

    # The processes that are started must find our bytecode, as they find an installed package's.
    compileall.compile_dir(nativenn.__path__[0], quiet=1)
    hardware = f"{processor_name()}, {operations.NATIVE.info()['instruction set']}"
    peers = "torch", "numpy", "onnxruntime", "openvino", "scikit-learn"
    versions = ", ".join(f"{name} {version(name)}" for name in peers)
    print(f"{hardware}, cores: {operations.NATIVE.info()['cores']}; {versions}.")
    if len(args.threads) > 1:
        race_at_each_count(args, hardware)
    else:
        race_at_one_count(args.only or names, args, f"{hardware}, {args.threads[0]} threads")


def race_at_each_count(args, hardware):
    sources = [GROUPS[name][1] for name in args.only] if args.only else [scaling.workloads]
    rows = {}
    for count in args.threads:
        use_threads(count)
        print(report.heading(f"Threads: {count}", *report.ROW_COLUMNS))
        for workload in (workload for source in sources for workload in source()):
            rows.setdefault(workload.name, {})[count] = row = race(workload, args.rounds)
            print(report.row_line(row), flush=True)
    path = args.chart or "threads.png"
    scaling.draw_curves(rows, hardware, path)
    print(f"\nThe curves are in {path}.")


def race_at_one_count(chosen, args, hardware):
    use_threads(*args.threads)
    groups, figures = {}, []
    for title, workloads, targets in (GROUPS[name] for name in GROUPS if name in chosen):
        print(report.heading(title, *report.ROW_COLUMNS))
        groups[title] = rows = []
        for workload in workloads():
            rows.append(race(workload, args.rounds))
            print(report.row_line(rows[-1]), flush=True)
        figures += report.print_figures(f"{title}: targets", targets(title, rows))
    if args.chart:
        report.chart(groups, hardware, args.chart)
    for name in (name for name in MODULES if name in chosen):
        figures += report.print_figures(name, MODULES[name].figures(args.rounds))
    report.print_figures("Missed targets", (figure for figure in figures if not figure.met))
    if args.headline:
        headline.draw(figures, hardware, args.headline)


if __name__ == "__main__":
    main()
