"""Compile a function for this processor with llvmlite, and keep its machine code on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ge_builder._files import write_atomically
from ge_builder._log import logger
from ge_builder.kernels.code import Code

_lock = threading.Lock()
_addresses: dict[str, int] = {}


@functools.cache
def obstacle() -> str | None:
    """Why no kernel can be compiled here; None if they can."""
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        return f"{error}; install it with pip install 'ge-builder[fast]'"
    architecture = llvm.get_process_triple().partition("-")[0]
    if sys.platform == "win32" or architecture not in ("x86_64", "aarch64", "arm64"):
        return f"they are written for x86-64 and Arm64 under Linux and macOS, not for {llvm.get_process_triple()}"
    if architecture == "x86_64" and not all(map(llvm.get_host_cpu_features().get, ("avx2", "fma", "f16c"))):
        return "this processor lacks AVX2, FMA or F16C"
    return None


def cache_folder() -> Path:
    if folder := os.environ.get("GE_BUILDER_CACHE_DIR"):
        return Path(folder, "kernels")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ge_builder", "kernels")


def compile_module(text: str, machine: Any) -> bytes:
    """An object file for `machine`. The kernels are vectorised and unrolled as they are written."""
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


class _Loader:
    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), ""
        with contextlib.suppress(RuntimeError):  # some systems tell only the processor's name
            features = llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._llvm, self._machine = llvm, target.create_target_machine(cpu, features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*"))]
        self._stamp = hashlib.sha256(b"".join(sources) + f"{llvm.llvm_version_info}{cpu}{features}".encode()).digest()

    def load(self, signature: str, write: Callable[[], Code]) -> int:
        name = "k" + hashlib.sha256(self._stamp + signature.encode()).hexdigest()[:32]
        if (machine_code := _cached(name)) is None:
            started = time.perf_counter()
            machine_code = compile_module(write().module(name), self._machine)
            logger.debug("compiled the kernel %s in %.0f ms", signature, (time.perf_counter() - started) * 1e3)
            _keep(name, machine_code)
        self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))


_loader = functools.cache(_Loader)


def _checksum(name: str, machine_code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + machine_code).digest()


def _cached(name: str) -> bytes | None:
    """The machine code on disk, if it is whole and this user wrote it."""
    with contextlib.suppress(OSError, RuntimeError), (cache_folder() / name).open("rb") as file:
        checksum, machine_code = file.read(32), file.read()
        if os.fstat(file.fileno()).st_uid == os.geteuid() and checksum == _checksum(name, machine_code):
            return machine_code
    return None


def _keep(name: str, machine_code: bytes) -> None:
    try:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(cache_folder() / name, _checksum(name, machine_code) + machine_code, 0o600)
    except (OSError, RuntimeError) as error:
        logger.info("a kernel will be compiled again next time (%s); set GE_BUILDER_CACHE_DIR to keep it", error)


def address_of(signature: str, write: Callable[[], Code]) -> int:
    """The address of the function that `write` gives, which is valid until the process ends."""
    if signature not in _addresses:
        with _lock:
            if signature not in _addresses:
                _addresses[signature] = _loader().load(signature, write)
    return _addresses[signature]
