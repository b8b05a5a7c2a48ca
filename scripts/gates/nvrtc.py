"""NVRTC through ctypes, called as src/tensor/cuda/nvrtc.rs calls it."""

import ctypes
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .tools import Unmeasurable


class Nvrtc:
    def __init__(self, path: Path, wanted: str) -> None:
        """Loads the library at `path`, or one under it if it is a folder: of the `wanted` major version, if it can."""
        found = [path] if path.is_file() else sorted(path.rglob("libnvrtc.so.1[23]"))
        if not found:
            raise Unmeasurable(f"there is no libnvrtc.so at {path}; unset FLUXCORE_NVRTC to have it fetched")
        self.path = max(found, key=lambda file: file.suffix[1:] == wanted.partition(".")[0])
        try:
            # NVRTC asks for these by their bare name, which resolves once they are loaded.
            self._builtins = [ctypes.CDLL(str(file)) for file in self.path.parent.glob("libnvrtc-builtins.so*")]
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise Unmeasurable(f"cannot load NVRTC: {error}") from error
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        # Only what it compiles shows the last part of its version.
        banner = self.compile("empty.cu", "", {}, [], "nvrtcGetPTX")[0].decode(errors="replace")
        self.release: str = re.findall(r", V([\d.]+)", banner)[0]

    def compile(
        self, name: str, text: str, headers: Mapping[str, str], flags: Sequence[str], getter: str = "nvrtcGetCUBIN"
    ) -> tuple[bytes, str]:
        """Returns the code and the compiler's log."""
        # NVRTC's own cache would start the driver and swallow the log.
        options = [*flags, "--no-cache"] if self.version >= (12, 9) else flags
        program = ctypes.c_void_p()
        source = (text.encode(), name.encode(), len(headers), _strings(headers.values()), _strings(headers))
        if self._library.nvrtcCreateProgram(ctypes.byref(program), *source):
            raise Unmeasurable(f"NVRTC could not read {name}")
        try:
            failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise Unmeasurable(f"{name} does not compile with {' '.join(flags)}:\n{log}")
            return self._output(program, getter), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, getter: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[getter + "Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value and self._library[getter](program, buffer):
            raise Unmeasurable(f"{getter} failed")
        return buffer.raw


def _strings(texts: Iterable[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
