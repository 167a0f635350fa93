"""An engine on a CPU that takes a GPU's path, with Triton's interpreter for its kernels."""

from dataclasses import replace

from triton.runtime import interpreter

from engine.kernels import select
from engine.kernels.triton import layers, matmul
from engine.runtime import runner


def quicken_interpreter(monkeypatch):
    """Spare the interpreter two chores that take most of its time and change no result.

    It works out whether each integer operation overflowed, for an assertion that is turned off. And it patches Triton's
    language again at every call of a helper, when once for each launch and module is enough.
    """
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*args, **settings):
        patched.clear()
        return launch(*args, **settings)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def use_triton(monkeypatch, roles=True):
    """Without `roles`, it is used only for quantized weights and experts."""
    quicken_interpreter(monkeypatch)
    precision = runner.select_precision
    monkeypatch.setattr(runner, "select_precision", lambda *args: replace(precision(*args), native=False, triton=True))
    for check in ("linear_problem", "experts_problem"):  # other tests run the checks, which are slow
        monkeypatch.setattr(layers, check, lambda *args: None)
    monkeypatch.setattr(matmul, "_FOR_FLOAT32", [matmul.Blocks(512, 256, 4, 1, 1)])  # few programs are faster here
    if roles:
        monkeypatch.setattr(select, "usable_back_ends", lambda *args: {"triton", "torch"})
        monkeypatch.setattr(select, "find_problem", lambda *args: None)
