"""An exception on its way from a worker to the training loop."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

from .._errors import ImageDecodeError, decode_error, fields_of
from .._torch_private import KeyErrorMessage


class Failure(NamedTuple):
    kinds: list[bytes]  # The exception's class and its bases, pickled, as far as they can be.
    whole: bytes
    attributes: bytes
    summary: str
    text: str
    is_decode_error: bool

    @staticmethod
    def of(error: Exception, worker: int) -> Failure:
        is_decode_error = isinstance(error, ImageDecodeError)
        kinds, whole, attributes = [], b"", pickle.dumps({})
        for kind in (error._original if isinstance(error, ImageDecodeError) else type(error)).__mro__:
            if issubclass(kind, Exception):
                with contextlib.suppress(Exception):
                    kinds.append(pickle.dumps(kind))
        with contextlib.suppress(Exception):
            attributes, whole = pickle.dumps(fields_of(error) if is_decode_error else vars(error)), pickle.dumps(error)
        trace = "".join(traceback.format_exception(error))
        text = f"Caught {type(error).__name__} in DataLoader worker process {worker}.\nOriginal {trace}"
        return Failure(kinds, whole, attributes, str(error), text, is_decode_error)

    def exception(self) -> Exception:
        """Of the original's type, with the worker's traceback in its message, as torch gives it."""
        kind: type[Exception] = RuntimeError
        for pickled in reversed(self.kinds):
            with contextlib.suppress(Exception):
                kind = pickle.loads(pickled)
        if self.is_decode_error:
            return decode_error(kind, f"{self.summary}\n\n{self.text}", pickle.loads(self.attributes))
        try:
            error = kind(KeyErrorMessage(self.text) if kind is KeyError else self.text)
        except Exception:  # Its constructor takes other arguments.
            error = kind.__new__(kind)
            error.args = (self.text,)
            with contextlib.suppress(Exception):  # Built-in ones such as UnicodeError need their fields.
                error = pickle.loads(self.whole)
            error.__cause__ = RuntimeError(self.text)
        with contextlib.suppress(Exception):
            vars(error).update(pickle.loads(self.attributes))
        return error
