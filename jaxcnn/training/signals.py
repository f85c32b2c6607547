"""Putting off Ctrl-C and SIGTERM until a checkpoint is written."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from jaxcnn.training import devices

STOPS = signal.SIGINT, signal.SIGTERM
SECONDS_TO_CLOSE = 5.0


class Signals:
    """Inside `with`, the first signal to stop is only noted, in `number`. A second acts at once."""

    _active: ClassVar[list[Signals]] = []

    def __init__(self, catch: bool) -> None:
        self.catch = catch and threading.current_thread() is threading.main_thread()
        self.number = 0
        self._before: dict[int, Any] = {}
        self._save: Callable[[], object] | None = None
        self._postponed: Exception | None = None
        self._impatience: threading.Timer | None = None

    def __enter__(self) -> Self:
        if self.catch:
            self._before = {number: signal.signal(number, self._note) for number in STOPS}
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._child_ended)
            _spare_children()
            self._active.append(self)
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if self._impatience:
            self._impatience.cancel()
        if self.catch:
            self._active.remove(self)
            self._restore()
        if kind is None and (number := devices.gather(self.number).max()):
            raise _exception(number)

    @contextlib.contextmanager
    def waiting(self, save: Callable[[], object]) -> Iterator[None]:
        """For reading data, while the state is at rest. A signal or an error calls `save`, and then acts.

        A signal to the whole process group also kills a loader's workers, and the loader may then fail or
        hang, even as it closes. So the handler itself saves, before it interrupts the loader.
        """
        try:
            self._save = save
            if self.number:
                self._interrupt()
            if self._postponed:
                raise self._postponed
            yield
        except Exception:
            if not self._save:  # it is the saving that failed
                raise
            self._save = None
            save()
            if self.number:
                raise self.stop(self.number) from None
            raise
        finally:
            self._save = None

    def stop(self, number: int) -> BaseException:
        """What to raise once all is saved. A loader that then hangs as it closes gets a second signal."""
        if self.catch and not self._impatience:
            main = threading.main_thread().ident or 0
            self._impatience = threading.Timer(SECONDS_TO_CLOSE, lambda: signal.pthread_kill(main, number))
            self._impatience.start()
        return _exception(number)

    def _note(self, number: int, frame: object) -> None:
        if self.number:
            raise _exception(number)
        self.number = number
        self._interrupt()

    def _interrupt(self) -> None:
        save, self._save = self._save, None
        if save:
            save()
            raise self.stop(self.number)

    def _child_ended(self, number: int, frame: object) -> None:
        """PyTorch's handler raises when a worker dies, which must not tear a step or a checkpoint."""
        try:
            self._before[number](number, frame)
        except Exception as error:
            if self._save:
                raise
            self._postponed = error

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + int(number))


@functools.cache
def _spare_children() -> None:
    """Give forked children the old handlers back, or `multiprocessing.Pool` could never end its workers."""
    masks = threading.local()

    def before() -> None:  # a signal that reached the child's inherited handler would be lost
        masks.old = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS if Signals._active else ())

    def in_parent() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.old)

    def in_child() -> None:
        while Signals._active:
            Signals._active.pop()._restore()
        in_parent()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
