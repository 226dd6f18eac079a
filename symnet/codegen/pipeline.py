"""numba's compiler, cut down to what a generated module needs. As it comes, it would quadruple the wait.

These classes extend numba's internals, which is why the package depends on one minor version of numba.
"""

import ctypes
import inspect
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from llvmlite import binding
from numba import _dynfunc  # type: ignore[attr-defined]
from numba.core import codegen, compiler, compiler_lock, cpu, types, typing
from numba.core.environment import Environment
from numba.core.typing import builtins as _  # noqa: F401
from numba.core.typing import templates

from symnet.locks import COMPILER_LOCK, INTERN_LOCK, acquire_around_fork

# llvmlite's lock is last: the finalizer of a model's machine code takes it, while any of the others may be held.
acquire_around_fork(COMPILER_LOCK, compiler_lock.global_compiler_lock, INTERN_LOCK, binding.ffi.lib._lock._lock)

type EntryPoint = Callable[[int, int, int, int], None]  # A module's `run(table, thread, first, last)`.


class ObjectCode(NamedTuple):
    """A compiled module, and the symbols that numba gave to its Python wrapper and to the wrapper's environment."""

    wrapper_symbol: bytes
    environment_symbol: bytes
    code: bytes


class Typing(typing.Context):
    def load_additional_registries(self) -> None:
        """None: the module's own Python is one loop over a range."""

    def _load_builtins(self) -> None:
        """Functions, but no attributes: to declare one of those is to load all of numba."""
        registry = templates.Registry()
        registry.functions, registry.globals = templates.builtin_registry.functions, templates.builtin_registry.globals
        if not self._registries:
            self.install_registry(registry)


class Context(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        """Importing these registers them. numba would also import NumPy's and SciPy's linear algebra, and more."""
        from numba.cpython import builtins, iterators, numbers, rangeobj  # noqa: F401

    def post_lowering(self, module: Any, library: Any) -> None:
        """Do not link numba's memory manager: nothing is allocated."""


@cache
def context() -> Context:
    return Context(Typing())


@cache
def machine() -> tuple[str, str, str]:
    """The triple, the CPU and its features, as numba compiles for them."""
    return context().codegen().magic_tuple()


def create_target_machine() -> binding.TargetMachine:
    """Create numba's target machine at the highest optimization level, whatever NUMBA_OPT says."""
    options = {"opt": 3}
    context().codegen()._customize_tm_options(options)
    return binding.Target.from_triple(machine()[0]).create_target_machine(**options)


class Routine:
    """A function of three integers that is given as LLVM code, and compiled into the function that calls it."""

    def __init__(self, name: str, assemble: Callable[[], binding.ModuleRef]) -> None:
        self.assemble = assemble
        self._numba_type_ = types.ExternalFunction(name, types.void(types.int64, types.int64, types.int64))


class Library(codegen.JITCodeLibrary):
    """The kernels are scheduled already, so they gain nothing from numba's three rounds of optimisation."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, binding.create_pass_builder(self._codegen._tm, binding.PipelineTuningOptions()))

    def _finalize_final_module(self) -> None:
        """Keep the module out of numba's execution engine, which never frees code."""
        self._finalized = True


def compile_module(source: str) -> ObjectCode:
    """Compile the function `run` of a generated module, with the routines that it calls."""
    module = ModuleType("symnet_kernels")
    exec(compile(source, "<symnet kernels>", "exec", dont_inherit=True), module.__dict__)
    function = inspect.unwrap(module.run)  # Under NUMBA_DISABLE_JIT, `njit` has not wrapped it.
    flags: Any = compiler.Flags()  # Unlike a dispatcher's, these ignore NUMBA_DEBUGINFO and its like.
    flags.release_gil = flags.no_compile = flags.no_cfunc_wrapper = True
    with compiler_lock.global_compiler_lock:
        library = Library(context().codegen(), "symnet")
        for routine in module.__dict__.values():
            if isinstance(routine, Routine):
                library.add_llvm_module(routine.assemble())
        signature = ((types.int64,) * 4, types.void)
        result = compiler.compile_extra(context().typing_context, context(), function, *signature, flags, {}, library)
        library._ensure_finalized()
        code = create_target_machine().emit_object(library._final_module)
        library._final_module.close()
    symbols = (result.fndesc.llvm_cpython_wrapper_name, result.fndesc.env_name)
    return ObjectCode(symbols[0].encode(), symbols[1].encode(), code)


def load_object_code(compiled: ObjectCode) -> EntryPoint:
    """Link `compiled` into an execution engine of its own, which is freed with the function that is returned."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(compiled.code))
    engine.finalize_object()
    module = ModuleType("symnet_kernels")
    environment = Environment(vars(module))
    address = engine.get_global_value_address(compiled.environment_symbol.decode())
    ctypes.c_void_p.from_address(address).value = id(environment)
    wrapper = engine.get_function_address(compiled.wrapper_symbol.decode())
    return _dynfunc.make_function(module, "run", "", wrapper, environment, (engine,))
