"""Run one command, and turn errors that the user can correct into a message and status 2."""

import _thread
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from pplci.cli.parser import build_parser
from pplci.errors import PplciError, PplciWarning

_USER_ERROR_STATUS = 2
# A shell reports a signal as 128 plus its number.
_SIGNAL_STATUS_OFFSET = 128
_BROKEN_PIPE_STATUS = 141
_INTERRUPT_RETRY_SECONDS = 0.05
_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]

_last_signal = signal.SIGINT
"""The signal behind the current `KeyboardInterrupt`. PyMC discards the exception, so that cannot carry it."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` give, by default those of the process, and return its exit status."""
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        from pplci.cli import commands

        with warnings.catch_warnings():
            # Every result prints these among its notes.
            warnings.simplefilter("ignore", PplciWarning)
            commands.run(options)
        sys.stdout.flush()
    except PplciError as error:
        print(f"pplci: {error}", file=sys.stderr)
        return _USER_ERROR_STATUS
    except KeyboardInterrupt:
        advice = " Run the same command to go on." if options.command == "study" else ""
        with suppress(OSError):  # After SIGHUP the terminal is closed.
            print(f"pplci: stopped.{advice}", file=sys.stderr)
        return _SIGNAL_STATUS_OFFSET + _last_signal
    except MemoryError:
        print("pplci: There is not enough memory. Use fewer variables, draws or workers.", file=sys.stderr)
        return _USER_ERROR_STATUS
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE_STATUS
        print(f"pplci: Cannot go on with {error.filename or 'the output'}: {error.strerror or error}.", file=sys.stderr)
        return _USER_ERROR_STATUS
    return 0


def _raise_interrupt(number: int, frame: FrameType | None) -> None:
    """Unwind the stack as Ctrl-C does, which removes temporary files and stops workers."""
    global _last_signal
    _last_signal = signal.Signals(number)
    raise KeyboardInterrupt


def _repeat_lost_interrupt(lost: sys.UnraisableHookArgs) -> None:
    """Python drops a Ctrl-C that arrives in a callback from C, as while numba loads a kernel."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(_INTERRUPT_RETRY_SECONDS, _thread.interrupt_main, [_last_signal]).start()
    else:
        sys.__unraisablehook__(lost)


def console() -> int:
    """`main` as a process of its own."""
    # Imports create many long-lived objects, and collecting garbage among them takes a fifth of a short run.
    gc.set_threshold(200_000)
    sys.unraisablehook = _repeat_lost_interrupt
    for number in _TERMINATION_SIGNALS:
        # A signal that the parent process ignores, as `nohup` does, stays ignored.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _raise_interrupt)
    try:
        return main()
    finally:
        gc.freeze()
