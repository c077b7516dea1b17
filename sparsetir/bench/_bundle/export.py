"""Writes the folder."""

import dataclasses
import importlib.metadata
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

import sparsetir
from sparsetir._toolchain.nvcc import ffi_folder
from sparsetir.backend.cuda.executors import compiling_on_first_call
from sparsetir.bench._bundle import ARCHIVE, FFI, plans, structures
from sparsetir.bench._bundle.cases import Case, all_cases
from sparsetir.bench._bundle.packing import Packer
from sparsetir.errors import InputError, SparseTIRError
from sparsetir.runtime import archive

# The part of the package that runs without TVM.
_SHIPPED = (
    *("__init__.py", "errors.py", "_toolchain", "runtime", "sim"),
    *("bench/__init__.py", "bench/_gpu_clock.py", "bench/_bundle"),
)
_SCRIPT = '''"""Checks and times sparsetir's CUDA kernels. See --help."""

import sys
from pathlib import Path

from sparsetir.bench._bundle.command import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
'''


def export(folder: Path, cases: Sequence[Case] | None = None) -> None:
    """An earlier export in `folder` is replaced."""
    try:
        _clear(folder)
        _copy_package(folder / "sparsetir")
        _copy_ffi(folder / FFI)
        (folder / "run.py").write_text(_SCRIPT, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror or error}") from error
    with (
        compiling_on_first_call(),
        archive.writing(folder / ARCHIVE, False, zipfile.ZIP_DEFLATED, Packer) as writer,
    ):
        listed = tqdm(all_cases() if cases is None else cases, unit="case", disable=None)
        writer.manifest["cases"] = [_stored(case, writer) for case in listed]
    megabytes = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
    print(f"Wrote {megabytes:.1f} MB. On the GPU machine, run: python {folder / 'run.py'}")


def _clear(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / "run.py"
    if script.is_file() and b"sparsetir.bench._bundle" in script.read_bytes():
        for name in ("sparsetir", FFI):
            shutil.rmtree(folder / name, ignore_errors=True)
        (folder / ARCHIVE).unlink(missing_ok=True)
    elif any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; name a new or an empty folder")


def _copy_package(to: Path) -> None:
    root = Path(sparsetir.__file__).parent
    for name in _SHIPPED:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        if (root / name).is_dir():
            shutil.copytree(root / name, to / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(root / name, to / name)


def _copy_ffi(to: Path) -> None:
    """The headers and the library that a kernel's launcher needs. Neither depends on Python."""
    shutil.copytree(ffi_folder() / "include", to / "include")
    (to / "lib").mkdir()
    shutil.copy(ffi_folder() / "lib" / "libtvm_ffi.so", to / "lib")
    for file in importlib.metadata.files("apache-tvm-ffi") or ():
        if file.parent.name == "licenses":
            shutil.copy(str(file.locate()), to)


def _stored(case: Case, writer: archive.Writer) -> archive.Json:
    variants = []
    for variant in plans.variants_of(case):
        label = " ".join(f"{name}={value}" for name, value in variant.items()) or "default"
        try:
            recording, format = plans.recorded(case, variant)
            outcome = {"format": format, "recording": writer.recording(recording)}
        except SparseTIRError as error:
            # The run reports it as a failure, and still checks the others.
            tqdm.write(f"{case.name}, {label}, cannot be planned: {error}", sys.stderr)
            outcome = {"error": f"it could not be planned: {error}"}
        variants.append({"label": label, **outcome})
    checksum = structures.checksum(structures.generate(case.structure, case.is_large))
    fields = dataclasses.asdict(case)
    return {"name": case.name, "case": fields, "checksum": checksum, "variants": variants}
