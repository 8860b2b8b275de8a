"""Spares Triton's interpreter the work that no result depends on."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def speed_up():
    # It would compute every integer's overflow for an assertion that it skips unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It would patch `triton.language` anew at every call within a kernel. Only the end of a
    # launch undoes the patches.
    patch_language = interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*arguments, **options):
        patch_language.cache_clear()
        return launch(*arguments, **options)

    interpreter.GridExecutor.__call__ = launch_afresh
