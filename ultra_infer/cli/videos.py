"""What `ultra-infer run` does with a video, a camera or a stream: a result for each frame, printed or written."""

import re
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from PIL import Image

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.files import replacing
from ultra_infer.base.json_text import json_text
from ultra_infer.base.progress import progress
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.cli.console import complain, say, say_json, status
from ultra_infer.cli.outputs import distinct_stems
from ultra_infer.media import video, video_writer
from ultra_infer.media.frames import Frames, frames
from ultra_infer.tasks.results import with_heading
from ultra_infer.tasks.task import ItemError, Task

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_OUTPUT_SUFFIXES = (*video_writer.SUFFIXES, *_JSON_LINES_SUFFIXES)
_FRAMES_WAITING_FOR_THE_ENCODER = 3
_ANIMATION_RATE = 10


def is_video_input(argument: str, output: Path | None) -> bool:
    """Tell whether an INPUT is run frame by frame. An animation is, if the output is a video or JSON lines."""
    wants_frames = output is not None and output.suffix.lower() in _OUTPUT_SUFFIXES
    return video.names_a_video(argument) or (wants_frames and argument.lower().endswith((".gif", ".webp")))


def output_files(sources: Sequence[str], output: Path | None, input_count: int) -> list[Path | None]:
    """Return where each video's results go, after checking `--output`. In a folder, each gets an .mp4 of its own."""
    if output is None or not sources:
        return [None] * len(sources)
    if output.suffix and not output.is_dir():
        if input_count > 1:
            raise ConfigError(f"--output {output} is one file, and there are {input_count} inputs. Give a folder.")
        if output.suffix.lower() not in _OUTPUT_SUFFIXES:
            raise ConfigError(
                f"for a video, --output is a folder or ends in {', '.join(_OUTPUT_SUFFIXES)}; got {output}"
            )
        paths = [output]
    else:
        paths = [output / f"{stem}.mp4" for stem in distinct_stems([_stem_of(source) for source in sources])]

    inputs = {Path(source).resolve() for source in sources}
    for path in paths:
        if path.resolve() in inputs:
            raise ConfigError(f"--output would overwrite the input {path}. Choose another place.")
    return [*paths]


def run_video(task: Task[Any, Any], source: str, output: Path | None, as_json: bool, every: int) -> bool:
    """Run a task on a video's frames, and return whether all went well.

    If the video breaks off, or Ctrl-C ends a live one, the output is finished with the frames so far.
    """
    name = video.name_of(source)
    try:
        with frames(source, every=every) as pictures, _open_output(task, name, pictures, every, output) as sink:
            error = _run_frames(task, name, pictures, sink, as_json)
            if error and not sink.count:
                raise error
    except ItemError as first_error:
        complain(first_error)
        return False

    if error:
        complain(error)
    status(f"{output} has {sink.count:,} frames" if output else f"{name}: {sink.count:,} frames")
    return error is None


class _FrameSink:
    """Where the frames' results go. This one only counts them."""

    is_file = False

    def __init__(self) -> None:
        self.count = 0

    def add(self, frame: Image.Image, result: Any) -> None:
        self.count += 1


class _JsonLinesSink(_FrameSink):
    """Writes a line of JSON for each frame."""

    is_file = True

    def __init__(self, task: Task[Any, Any], name: str, path: Path, stack: ExitStack) -> None:
        super().__init__()
        self._task = task
        self._name = name
        self._file = stack.enter_context(path.open("w", encoding="utf-8"))

    def add(self, frame: Image.Image, result: Any) -> None:
        self._file.write(json_text(_as_json(self._task, self._name, frame, result)) + "\n")
        super().add(frame, result)


class _VideoSink(_FrameSink):
    """Draws each result on its frame and encodes that, in a thread of its own."""

    is_file = True

    def __init__(self, task: Task[Any, Any], rate: float, path: Path, stack: ExitStack) -> None:
        super().__init__()
        self._task = task
        self._writer = stack.enter_context(closing(video_writer.VideoWriter(path, rate)))
        self._pool = stack.enter_context(ThreadPoolExecutor(1, "ultra-infer-encode"))
        self._waiting: deque[Future[None]] = deque()
        stack.callback(self._wait_until, 0)

    def add(self, frame: Image.Image, result: Any) -> None:
        self._waiting.append(self._pool.submit(self._draw_and_write, frame, result))
        # The first frame is waited for, so that a result which cannot be drawn is reported at once.
        self._wait_until(_FRAMES_WAITING_FOR_THE_ENCODER if self.count else 0)
        super().add(frame, result)

    def _wait_until(self, frames_left: int) -> None:
        while len(self._waiting) > frames_left:
            self._waiting.popleft().result()

    def _draw_and_write(self, frame: Image.Image, result: Any) -> None:
        time = frame.info["time"]
        with failing_the_item(f"drawing the result of {self._task.task}"):
            picture = self._task.draw(result, frame)
        if picture is None:
            raise ConfigError(
                f"the results of {self._task.task} cannot be drawn. Give an --output that ends in .jsonl."
            )
        self._writer.write(picture, time)


@contextmanager
def _open_output(
    task: Task[Any, Any], name: str, pictures: Frames, every: int, output: Path | None
) -> Iterator[_FrameSink]:
    if output is None:
        yield _FrameSink()
        return
    with replacing(output) as scratch, ExitStack() as stack:
        if output.suffix.lower() in _JSON_LINES_SUFFIXES:
            yield _JsonLinesSink(task, name, scratch, stack)
        else:
            yield _VideoSink(task, (pictures.rate or _ANIMATION_RATE) / every, scratch, stack)


def _run_frames(task: Task[Any, Any], name: str, pictures: Frames, sink: _FrameSink, as_json: bool) -> Exception | None:
    """Give each result to the sink, and print it unless that is a file. Return the error that ended the run."""
    is_quiet = sink.is_file and not as_json
    with (
        _noting_stop_signals() if pictures.is_live else nullcontext(threading.Event()) as should_stop,
        progress(f"Running {name}", pictures.count) if is_quiet else nullcontext(lambda amount: None) as advance,
        closing(task.predict_frames(pictures)) as pairs,
    ):
        try:
            for frame, result in pairs:
                if as_json:
                    say_json(_as_json(task, name, frame, result))
                elif not is_quiet:
                    _print_as_text(task, frame, result)
                sink.add(frame, result)
                advance(1)
                if should_stop.is_set():
                    break
        except ItemError as error:
            return error
    return None


def _as_json(task: Task[Any, Any], name: str, frame: Image.Image, result: Any) -> dict[str, Any]:
    heading = {"input": name, "frame": frame.info["frame"], "time": frame.info["time"]}
    with failing_the_item(f"converting the result of {task.task}"):
        return with_heading(heading, task.result_as_json(result))


def _print_as_text(task: Task[Any, Any], frame: Image.Image, result: Any) -> None:
    with failing_the_item(f"converting the result of {task.task}"):
        say(f"frame {frame.info['frame']} at {frame.info['time']:.3f} s\n{task.result_as_text(result)}")


def _stem_of(source: str) -> str:
    """Return the start of an output file's name. That of a camera or a stream is made of its name's letters."""
    if video.is_camera_or_stream(source):
        return re.sub(r"\W+", "-", video.name_of(source)).strip("-")
    return Path(source).stem


@contextmanager
def _noting_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets. A second one acts as usual."""
    should_stop = threading.Event()

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        restore_handlers()
        should_stop.set()

    previous_handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield should_stop
    finally:
        restore_handlers()
