"""A reader for `DecoderPool` that fails on request, in each of the ways that a native one can."""

import ctypes
import os
import sys
import time

from eyrie.models.errors import ImageError

FAULTY = "tests.kit.readers:FaultyReader"


class FaultyReader:
    def __init__(self, data):
        if not data:
            raise ImageError("it is empty")
        self._data = data

    def cut(self, start, stop):
        os.write(1, b"what a library prints")
        os.write(2, b"what a library prints")
        return self._data[start:stop]

    def describe(self):
        return os.getpid(), "torch" in sys.modules

    def crash(self):
        ctypes.string_at(0)

    def spin(self, seconds=1e9):
        end = time.process_time() + seconds
        while time.process_time() < end:
            sum(range(10_000))

    def hang(self):
        time.sleep(1e6)

    def swell(self):
        return len(bytearray(512 << 20))

    def stumble(self):
        return self._data[10**6]


class HangingVideoReader(FaultyReader):
    probe = FaultyReader.hang
