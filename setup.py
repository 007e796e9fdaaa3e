"""Builds the ``native`` backend. Everything else about the package is in pyproject.toml.

``NATIVENN_THREADS=0`` builds without threads.
``NATIVENN_CHECKED=1`` builds for finding memory faults: with bounds checks, AddressSanitizer,
UBSan, and AVX-512's tiles as one more instruction set that runs on any CPU.
"""

import os
import platform
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "nativenn.backends.native"
NATIVE = Path(*PACKAGE.split("."))
SIMD, RUNTIME = NATIVE / "simd", NATIVE / "runtime"
CHECKED = os.environ.get("NATIVENN_CHECKED") == "1"
BUILD = Path("build", "checked" if CHECKED else "release")
OLDEST_NUMPY = "NPY_1_25_API_VERSION"  # which NumPy 1.26 has too. The default rises with each NumPy
THREADS = os.environ.get("NATIVENN_THREADS") != "0"


def target_architectures() -> set[str]:
    """Return what the compiler builds for. A Mac's Python may hold two, and cross-compile."""
    if not sysconfig.get_platform().startswith("macosx"):
        return {sysconfig.get_platform().rpartition("-")[2]}
    # Unless the caller chooses, this Mac's own: code for two at once could have no AVX kernels.
    flags = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    return set(re.findall(r"-arch\s+(\S+)", flags)) or {platform.machine()}


TARGETS = target_architectures()
X86 = {"x86_64"} == TARGETS


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    tile_vectors: int  # a tile is six rows of these: 2 fit 16 registers, and 4 fit 32
    features: tuple[str, ...] = ()  # as both -m and __builtin_cpu_supports name them


# The last one that the CPU supports is the default.
INSTRUCTION_SETS = [InstructionSet("baseline", 16, 2 if "x86_64" in TARGETS else 4)]
if CHECKED:
    INSTRUCTION_SETS.insert(0, InstructionSet("avx512_tiles", 64, 4))
if X86:
    INSTRUCTION_SETS.append(InstructionSet("avx2", 32, 2, ("avx2", "fma")))
    INSTRUCTION_SETS.append(InstructionSet("avx512", 64, 4, ("avx512f", "fma")))

# None of these changes a result. They free the compiler to vectorise comparisons and sqrt.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fstrict-aliasing", "-fno-wrapv"]
# On some Intel CPUs, a short loop that happens to straddle 32 bytes runs at half speed.
FLAGS += ["-falign-loops=32"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if CHECKED else []
if CHECKED:
    FLAGS += ["-O1", "-g1", *SANITIZERS]

# Unrolling speeds the loops of a few modules by a fifth, and only slows the build of the others.
# Some have no loop over elements at all.
MODULE_FLAGS = {
    **dict.fromkeys(("_bias", "_norm", "_softmax"), ("-funroll-loops",)),
    **dict.fromkeys(
        ("_conv", "_engine", "_matmul", "_scratch", "_storage", "_support", "_thread_pool"),
        ("-Os",),
    ),
}


class BuildNative(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        work = Path(self.build_temp)
        work.mkdir(parents=True, exist_ok=True)
        self.write_instruction_sets(work / "each_instruction_set.h")
        jobs = [(work, isa, bits) for isa in INSTRUCTION_SETS for bits in (32, 64)]
        with ThreadPoolExecutor(self.parallel) as pool:
            kernels = list(pool.map(lambda job: self.compile_kernels(*job), jobs))
        for extension in self.extensions:
            own = MODULE_FLAGS.get(extension.name.rpartition(".")[2], ())
            extension.extra_compile_args = [*FLAGS, *own]
            extension.extra_link_args = [*SANITIZERS, "-pthread"]
            if extension.name.endswith("._engine"):
                extension.include_dirs = [*extension.include_dirs, str(work)]
                extension.extra_objects = kernels
                extension.depends = [*extension.depends, *kernels]
        super().build_extensions()

    def write_instruction_sets(self, header: Path) -> None:
        """List each instruction set as X(name, whether this CPU and its OS support it)."""
        rows = []
        for isa in INSTRUCTION_SETS:
            tests = [f'__builtin_cpu_supports("{feature}")' for feature in isa.features]
            rows.append(f"X({isa.name}, {' && '.join(tests) or 1})")
        header.write_text(f"#define EACH_INSTRUCTION_SET(X) {' '.join(rows)}\n")

    def compile_kernels(self, work: Path, isa: InstructionSet, bits: int) -> str:
        table = f"nativenn_{isa.name}_{bits}"
        source, folder = str(SIMD / "kernels.c"), str(work / table)
        (target,) = self.compiler.object_filenames([source], output_dir=folder)
        changed = max(path.stat().st_mtime for path in [Path(__file__), *SIMD.glob("*.[ch]")])
        if self.force or not os.path.exists(target) or os.path.getmtime(target) < changed:
            macros = {
                "TABLE": table,
                "REAL_BITS": bits,
                "VECTOR_BYTES": isa.vector_bytes,
                "TILE_VECTORS": isa.tile_vectors,
            }
            flags = [*FLAGS, "-ffp-contract=fast", "-Wno-psabi"]
            flags += [] if CHECKED else ["-O2"]  # the kernels are unrolled and vectorised by hand
            flags += [f"-m{feature}" for feature in isa.features]
            # These keep unaligned loads whole, and allow PREFETCHW, which older CPUs pass over.
            flags += ["-mtune=haswell", "-mprfchw"] if isa.features else []
            self.compiler.compile([source], folder, list(macros.items()), extra_postargs=flags)
        return target


def extensions() -> list[Extension]:
    headers = [str(SIMD / "kernels.h"), *map(str, RUNTIME.glob("*.h"))]
    folders = [str(SIMD), str(RUNTIME), np.get_include()]
    macros = [
        ("NPY_NO_DEPRECATED_API", OLDEST_NUMPY),
        ("NPY_TARGET_VERSION", OLDEST_NUMPY),
        ("NATIVENN_CHECKED", str(int(CHECKED))),
        ("NATIVENN_THREADS", str(int(THREADS))),
    ]
    modules = [
        Extension(
            ".".join(path.with_suffix("").parts), [str(path)], folders, macros, depends=headers
        )
        for path in sorted(NATIVE.rglob("*.pyx"))
    ]
    # One copy of Cython's support code serves all the modules.
    shared = Extension(f"{PACKAGE}.runtime._support", [str(RUNTIME / "_support.c")])
    return cythonize(
        [shared, *modules],
        nthreads=os.cpu_count(),
        build_dir=str(BUILD / "cython"),
        shared_utility_qualified_name=shared.name,
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildNative},
        options={"build": {"build_base": str(BUILD)}},
    )
