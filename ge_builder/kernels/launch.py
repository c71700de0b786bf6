"""A kernel with its arguments: which of them its machine code is specialised for, and which it reads as it runs."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder._arrays import Array
from ge_builder.kernels.code import FLOAT, Code, Term
from ge_builder.kernels.numbers import Pointer


class Buffer(NamedTuple):
    """One of the arrays that a launch is run on, which is contiguous."""

    slot: int
    dtype: str
    is_uniform: bool = False


class Fixed(NamedTuple):
    """An argument that reaches the kernel as it is, while it is written. So do None and a bool."""

    value: Any


class Thread(NamedTuple):
    """Which of the parts of a launch this one is, and its own memory for float32 values."""

    scratch: Pointer
    part: Term
    parts: Term


class Launch:
    """A call of `kernel(code, thread, **arguments)`.

    A `Buffer` and an int64 array reach the kernel as a `Pointer`, an int and a float as a `Term`, and a list as a list
    of those. `scratch` counts the float32 values that each thread needs. With `is_shared`, each thread takes a part.
    """

    def __init__(self, kernel: Callable[..., None], *, scratch: int = 0, is_shared: bool = False, **arguments: Any):
        self.kernel, self.scratch, self.is_shared = kernel, scratch, is_shared
        self._arguments = arguments
        leaves = list(_leaves(list(arguments.values())))
        self.words = [_word(leaf) for leaf in leaves]
        """What the machine code reads, with 0 in the place of each buffer's address."""
        self.buffers = [(place, leaf.slot) for place, leaf in enumerate(leaves) if isinstance(leaf, Buffer)]
        self.signature = f"{kernel.__name__}({ {name: _form(x) for name, x in arguments.items()} })"
        """Equal for the launches that share their machine code."""

    def write(self) -> Code:
        """A function of the words' address, the scratch memory's, the part's number and the number of parts."""
        code = Code(4)
        address, scratch, part, parts = code.parameters
        words = iter([(Pointer.to(address, "int64") + place).raw() for place in range(len(self.words))])
        arguments = {name: _read(x, words) for name, x in self._arguments.items()}
        self.kernel(code, Thread(Pointer.to(scratch, "float32"), part, parts), **arguments)
        return code


def _is_fixed(x: Any) -> bool:
    return x is None or isinstance(x, bool | Fixed)


def _leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    for x in arguments:
        if isinstance(x, list):
            yield from _leaves(x)
        elif not _is_fixed(x):
            yield x


def _word(x: Buffer | Array | float) -> int:
    if isinstance(x, float):
        return int(struct.unpack("q", struct.pack("d", x))[0])
    return 0 if isinstance(x, Buffer) else x.ctypes.data if isinstance(x, np.ndarray) else int(x)


def _form(x: Any) -> Any:
    if isinstance(x, list):
        return [_form(item) for item in x]
    if isinstance(x, Buffer):
        return x[1:]
    return x if _is_fixed(x) else "table" if isinstance(x, np.ndarray) else "real" if isinstance(x, float) else "index"


def _read(x: Any, words: Iterator[Term]) -> Any:
    if isinstance(x, list):
        return [_read(item, words) for item in x]
    if _is_fixed(x):
        return x.value if isinstance(x, Fixed) else x
    word = next(words)
    if isinstance(x, Buffer):
        return Pointer.to(word, x.dtype, x.is_uniform)
    if isinstance(x, np.ndarray):
        return Pointer.to(word, "int64")
    return word.to("double", "bitcast").to(FLOAT, "fptrunc") if isinstance(x, float) else word
