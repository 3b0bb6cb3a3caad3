"""Runs checks in a child process, so that a kernel that crashes or hangs is only one more fault."""

import faulthandler
import gc
import multiprocessing
import signal
import traceback
from pathlib import Path

from support.fuzzing.checks import Unfit
from support.systems import FORKS

#: The verdict on a case that says nothing about the compiler.
UNFIT = "unfit"


def verdict(run, item):
    """None if all is well. Otherwise the first line is the kind of fault, and the rest details."""
    try:
        run(item)
    except Unfit:
        return UNFIT
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(place.filename).name}:{place.name}"
        headline = str(error).partition("\n")[0] if isinstance(error, AssertionError) else ""
        return f"{kind} {headline}\n{''.join(traceback.format_exception(error, limit=-4))}"
    return None


def verdicts(run, items, patience):
    """Gives each item with its verdict. One that takes over `patience` seconds has hung."""
    context, done = multiprocessing.get_context("fork" if FORKS else "spawn"), 0
    while done < len(items):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(run, items[done:], writer))
        child.start()
        writer.close()
        try:
            is_alive = True
            while is_alive and done < len(items):
                is_alive, found = _receive(reader, child, patience)
                yield items[done], found
                done += 1
        finally:
            child.kill()
            child.join()
            reader.close()


def _work(run, items, writer):
    faulthandler.disable()
    # The IR is full of cycles, and collecting them at the usual pace takes a fifth of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    for item in items:
        writer.send(verdict(run, item))


def _receive(reader, child, patience):
    if not reader.poll(patience):
        return False, "hang"
    try:
        return True, reader.recv()
    except EOFError:
        child.join()
        code = child.exitcode
        return False, f"crash: {signal.Signals(-code).name if code < 0 else f'status {code}'}"
