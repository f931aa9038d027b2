"""Compiles LLVM modules for this host and links them into the process, each only once."""

import ctypes
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import llvmlite
from llvmlite import binding as llvm

from npuc.dialect.disk_cache import identity_of
from npuc.dialect.locks import Lock

_FORMAT = b"npuc native code 1\n"
_DIGEST_BYTES = 32


class CodeCache(Protocol):
    """Keeps machine code between processes.

    A key is a hex digest of the code's source, the host CPU and the simulator's version. A damaged
    entry is noticed and compiled again.
    """

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...


_lock = Lock()
_libraries: dict[str, Any] = {}  # They own their code, so they stay for the life of the process.


@cache
def host_features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems; the baseline still runs.
        return ""


@cache
def _machine() -> Any:
    features = host_features()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_machine())


@cache
def _version() -> bytes:
    """Covers all that shapes the machine code but the design: this host, LLVM and our sources."""
    host = (host_features(), llvm.get_host_cpu_name(), llvm.get_process_triple())
    return repr((host, llvmlite.__version__, identity_of("dialect", "simulator"))).encode()


def _optimise(parsed: Any) -> None:
    """Our code is vectorised already. LLVM's usual pipeline takes ten times as long as this."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    with (
        llvm.create_pass_builder(_machine(), tuning) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_always_inliner_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)


def compile_module(module: Any) -> bytes:
    """An object file for this host."""
    module.triple = llvm.get_process_triple()
    module.data_layout = str(_machine().target_data)
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        _optimise(parsed)
        # The scheduler interleaves products until they spill. The option is for the whole process.
        llvm.set_option("npuc", "-enable-misched=false")
        try:
            return bytes(_machine().emit_object(parsed))
        finally:
            llvm.set_option("npuc", "-enable-misched=true")


def _seal(code: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(code).digest() + code


def _object_code(key: str, build: Callable[[], Any], store: CodeCache | None) -> bytes:
    stored = store.get(key) if store is not None else None
    if stored is not None:
        code = stored[len(_FORMAT) + _DIGEST_BYTES :]
        if _seal(code) == stored:
            return code
    code = compile_module(build())
    if store is not None:
        store.put(key, _seal(code))
    return code


def link(
    content: str,
    build: Callable[[], Any],
    exports: Sequence[str],
    imports: Mapping[str, int],
    store: CodeCache | None,
) -> dict[str, int]:
    """The addresses of `exports` in the module that `content` identifies and `build` makes."""
    with _lock:
        key = hashlib.sha256(_version() + content.encode()).hexdigest()
        if key not in _libraries:
            library = llvm.JITLibraryBuilder().add_object_img(_object_code(key, build, store))
            library.add_current_process()
            for name, address in imports.items():
                library.import_symbol(name, address)
            for name in exports:
                library.export_symbol(name)
            _libraries[key] = library.link(_linker(), key)
        return {name: _libraries[key][name] for name in exports}


def callable_at(address: int, parameters: int) -> Callable[..., int]:
    """A native function of integers. Other threads run while it does."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)
