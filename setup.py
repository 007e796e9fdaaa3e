"""Builds the ``native`` backend. Everything else about the package is in pyproject.toml.

``NATIVENN_THREADS=0`` builds without threads.
``NATIVENN_CHECKED=1`` builds for finding memory faults: with bounds checks, AddressSanitizer,
UBSan, and two more instruction sets that run on any CPU: AVX-512's tiles, and a byte dot product.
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
from setuptools.errors import CompileError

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
    features: tuple[str, ...] = ()  # as -m names them
    floats: str = (
        ""  # the set whose float kernels it shares, if it only adds a dot product of bytes
    )

    def with_byte_dot(self, name: str, *features: str) -> "InstructionSet":
        return self._replace(name=name, features=(*self.features, *features), floats=self.name)

    @property
    def flags(self) -> list[str]:
        if "dotprod" in self.features:
            return ["-march=armv8.2-a+dotprod"]
        # These keep unaligned loads whole, and allow PREFETCHW, which older CPUs pass over.
        tuning = ["-mtune=haswell", "-mprfchw"] if self.features else []
        return [*(f"-m{feature}" for feature in self.features), *tuning]


# The last one that the CPU supports is the default.
BASELINE = InstructionSet("baseline", 16, 2 if "x86_64" in TARGETS else 4)
INSTRUCTION_SETS = [BASELINE]
if CHECKED:
    TILES = InstructionSet("avx512_tiles", 64, 4)
    INSTRUCTION_SETS[:0] = [TILES, BASELINE.with_byte_dot("byte_dot_tiles")]
if X86:
    AVX2 = InstructionSet("avx2", 32, 2, ("avx2", "fma", "f16c"))
    AVX512 = InstructionSet("avx512", 64, 4, ("avx512f", "avx512bw", "fma"))
    INSTRUCTION_SETS += [AVX2, AVX2.with_byte_dot("avx_vnni", "avxvnni")]
    INSTRUCTION_SETS += [AVX512, AVX512.with_byte_dot("avx512_vnni", "avx512vnni")]
if {"aarch64", "arm64"} >= TARGETS:
    INSTRUCTION_SETS.append(BASELINE.with_byte_dot("neon_dot", "dotprod"))
# runtime/instruction_sets.h tests for these, and __builtin_cpu_supports for the others.
OWN_TESTS = ("f16c", "avxvnni", "dotprod")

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
        sets = [isa for isa in INSTRUCTION_SETS if not isa.floats or self.knows(work, isa)]
        self.write_instruction_sets(work / "each_instruction_set.h", sets)
        jobs = [(isa, kind) for kind in ("32", "64") for isa in sets if not isa.floats]
        jobs += [(isa, "quantized") for isa in sets]
        with ThreadPoolExecutor(self.parallel) as pool:
            kernels = list(pool.map(lambda job: self.compile_kernels(work, *job), jobs))
        for extension in self.extensions:
            own = MODULE_FLAGS.get(extension.name.rpartition(".")[2], ())
            extension.extra_compile_args = [*FLAGS, *own]
            extension.extra_link_args = [*SANITIZERS, "-pthread"]
            if extension.name.endswith("._engine"):
                extension.include_dirs = [*extension.include_dirs, str(work)]
                extension.extra_objects = kernels
                extension.depends = [*extension.depends, *kernels]
        super().build_extensions()

    def knows(self, work: Path, isa: InstructionSet) -> bool:
        """Say whether the compiler has a set's flags. GCC before 11 lacks AVX-VNNI."""
        probe = work / "probe.c"
        probe.write_text("int probe;\n")
        try:
            self.compiler.compile([str(probe)], str(work), extra_postargs=isa.flags)
        except CompileError:
            return False
        return True

    def write_instruction_sets(self, header: Path, sets: list[InstructionSet]) -> None:
        """List each as X(name, whose float kernels, whether this CPU and its OS support it)."""
        rows = []
        for isa in sets:
            tests = [
                f"has_{feature}()"
                if feature in OWN_TESTS
                else f'__builtin_cpu_supports("{feature}")'
                for feature in isa.features
            ]
            rows.append(f"X({isa.name}, {isa.floats or isa.name}, {' && '.join(tests) or 1})")
        header.write_text(f"#define EACH_INSTRUCTION_SET(X) {' '.join(rows)}\n")

    def compile_kernels(self, work: Path, isa: InstructionSet, kind: str) -> str:
        """Compile the micro-kernels for floats of "32" or "64" bits, or the "quantized" ones."""
        table = f"nativenn_{isa.name}_{kind}"
        macros = {
            "TABLE": table,
            "VECTOR_BYTES": isa.vector_bytes,
            "TILE_VECTORS": isa.tile_vectors,
        }
        if kind == "quantized":
            source, contraction = SIMD / "quantized" / "quantized.c", "off"
            macros["BYTE_DOT"] = int(bool(isa.floats))
        else:
            source, contraction = SIMD / "kernels.c", "fast"
            macros["REAL_BITS"] = kind
        folder = str(work / table)
        (target,) = self.compiler.object_filenames([str(source)], output_dir=folder)
        read = [Path(__file__), *SIMD.glob("*.h"), *source.parent.glob("*.[ch]")]
        changed = max(path.stat().st_mtime for path in read)
        if self.force or not os.path.exists(target) or os.path.getmtime(target) < changed:
            flags = [*FLAGS, f"-ffp-contract={contraction}", "-Wno-psabi", *isa.flags]
            flags += [] if CHECKED else ["-O2"]  # the kernels are unrolled and vectorised by hand
            self.compiler.compile([str(source)], folder, list(macros.items()), extra_postargs=flags)
        return target


def extensions() -> list[Extension]:
    tables = [SIMD / "kernels.h", SIMD / "quantized" / "quantized.h"]
    headers = [*map(str, tables), *map(str, RUNTIME.glob("*.h"))]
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
