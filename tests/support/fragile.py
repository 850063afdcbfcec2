"""A user's task that fails in whichever way its item names."""

import os
import threading
import time

import support
from support.projects import write
from support.servers import deployment

CODE = """
import ctypes, os, pathlib, signal, time

import numpy as np

import ultra_infer as ui

HERE = pathlib.Path(__file__).parent
if (HERE / "broken").exists():
    raise RuntimeError("the folder says so")


class Fragile(ui.ModelTask):
    takes = "text"

    class Options(ui.Options):
        version: int = 1
        example: str = "fine"

    def example(self):
        return self.options.example

    def preprocess(self, text):
        print("chatter on stdout")
        if text == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if text == "hang":  # A native call that never gives up the interpreter's lock.
            (HERE / "hanging").touch()
            ctypes.PyDLL(None).sleep(3600)
        if text == "memory":
            bytearray(2**60)
        if text == "raise":
            raise KeyError("no such thing")
        while text == "wait" and not (HERE / "go").exists():
            time.sleep(0.01)
        return {"x": np.float32([[len(text), 0]])}

    def postprocess(self, outputs, text):
        return {"text": text, "twice": outputs["y"][0, 0], "version": self.options.version}
"""


def fragile(folder, name="fragile", **settings):
    """Writes the task and a deployment of it, and returns the latter."""
    write(folder, "fragile.py", CODE)
    if not (folder / "doubling.onnx").exists():
        support.save(support.DOUBLE, folder / "doubling.onnx")
    return deployment(folder, name, **{"task": "fragile.py:Fragile", "model": "doubling.onnx"} | settings)


def ask(server, text, name="fragile", **more):
    return server.http.post(f"/v1/models/{name}/predict", content=text, **more)


class Holder:
    """An object for a child process."""

    def __init__(self):
        self.kept = []

    def echo(self, value):
        return value

    def keep(self, array):
        self.kept.append(array[1:])

    def extremes(self):
        return [(array.min(), array.max()) for array in self.kept]

    def is_in_main_thread(self):
        return threading.current_thread() is threading.main_thread()

    def make_lock(self):
        return threading.Lock()

    def fork_and_exit(self):
        if os.fork() == 0:
            time.sleep(600)
        os._exit(3)

    def close(self):
        pass
