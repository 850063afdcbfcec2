"""Reading a language model's prompts from a command's arguments and a batch job's rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.base.settings import StrictModel
from ultra_infer.media import image
from ultra_infer.tasks.items import Item, ItemReader, is_file, is_folder
from ultra_infer.tasks.readers import ImageReader, RowPrompt
from ultra_infer.tasks.text_files import TEXT_SUFFIXES, names_a_file, read_text_file

_QUESTION_ABOUT_AN_IMAGE = "Describe this picture."


class PromptColumns(StrictModel):
    prompt: RowPrompt | None = None
    file: str | None = None
    seed: int | None = None


class PromptReader(ItemReader):
    """An item is a prompt: a text, a list of texts and images, or chat messages."""

    columns = PromptColumns
    text_columns = ("prompt",)

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        """Return one prompt, made of all the arguments' words, text files and images."""
        if not "".join(arguments).strip():
            raise InputError("the prompt is empty")

        parts: list[str | Path] = []
        for argument in arguments:
            if _names_an_image(argument):
                parts.append(Path(argument))
                continue
            text = _text_of(argument)
            parts.append(f" {text}" if parts and isinstance(parts[-1], str) else text)
        files = tuple(Path(argument) for argument in arguments if _names_an_image(argument) or is_file(argument))
        return [Item(parts, " ".join(arguments), "answer", files)]

    def samples(self, argument: str) -> list[Item]:
        """Return a text as a prompt of its own. An image, or each one in a folder, gets a question about it."""
        if is_folder(argument) or (is_file(argument) and _names_an_image(argument)):
            images = ImageReader().from_arguments([argument])
            return [Item([item.value, _QUESTION_ABOUT_AN_IMAGE], item.name) for item in images]
        return self.from_arguments([argument])

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        if "prompt" not in row:
            raise InputError("the row has no prompt")
        prompt = [base / row["file"], row["prompt"]] if row.get("file") else row["prompt"]
        return Item(prompt, arguments={"seed": row.get("seed")})


def _text_of(argument: str) -> str:
    """Return an argument's words, or the text of the file that it names. A mistyped image's name is refused."""
    suffix = Path(argument).suffix.lower()
    if len(argument.split()) == 1 and "://" not in argument and suffix not in TEXT_SUFFIXES:
        for image_suffix in image.SUFFIXES:
            if _is_slip_for(suffix, image_suffix):
                raise InputError(f"{argument} is no image's name. Did you mean {Path(argument).stem}{image_suffix}?")
    return read_text_file(Path(argument)) if names_a_file(argument) else argument


def _is_slip_for(typed: str, suffix: str) -> bool:
    """Return whether a suffix has the letters of another in the wrong order, or has one of them twice."""
    return set(typed) == set(suffix) and len(typed) - len(suffix) in (0, 1)


def _names_an_image(argument: str) -> bool:
    """Tell an image from words: it ends like an image's name, and is a file or has no space."""
    return argument.lower().endswith(image.SUFFIXES) and (" " not in argument or is_file(argument))
