"""Pickling a user's function or class without the secrets that it has captured."""

import functools
import io
import pickle
from typing import Any

import cloudpickle

from rlx.config.secrets import REFERENCE, concealed, revealed, secret_variables


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._variables = secret_variables()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not functools.partial:
            return super().reducer_override(value)
        keywords = {
            name: concealed(each, f"env.kwargs.{name}") if isinstance(each, str) else each
            for name, each in value.keywords.items()
        }
        return functools.partial, (value.func,), (value.func, value.args, keywords, vars(value))

    def persistent_id(self, value: Any) -> bytes | None:
        """Bytes, since an id that is text would be asked for its own id in turn."""
        if type(value) is not str:
            return None
        for secret, name in self._variables.items():
            value = value.replace(secret, f"${{oc.env:{name}}}")
        return value.encode(errors="surrogatepass") if REFERENCE.search(value) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, stored: bytes) -> str:
        return "".join(revealed(stored.decode(errors="surrogatepass"), "A value in env="))


def dumps(value: Any) -> bytes:
    """As cloudpickle's, with references for secret variables' values and a partial's secrets."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Read a pickle, with the present value of each variable that it refers to."""
    return _Unpickler(io.BytesIO(data)).load()
