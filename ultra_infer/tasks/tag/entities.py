"""Joining labelled tokens into words, and words into entities."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

from ultra_infer.ir.tensor import Array

Aggregation: TypeAlias = Literal["first", "average", "max", "simple"]

_OUTSIDE = "O"
_STARTING_PREFIXES = ("B-", "S-", "U-")
_ENDING_PREFIXES = ("E-", "L-", "S-", "U-")
_PREFIXES = ("I-", *_STARTING_PREFIXES, *_ENDING_PREFIXES)


@dataclass(frozen=True)
class Entity:
    """A labelled span. `start` and `end` index the characters of the text as it was given."""

    label: str
    start: int
    end: int
    text: str
    score: float


@dataclass(frozen=True)
class TaggedText:
    """The entities of a text, in order."""

    entities: list[Entity]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{one.score:.4f}  {one.label}  {one.start}-{one.end}  {one.text}" for one in self.entities]
        return "\n".join(lines) or "no entities"


@dataclass(frozen=True)
class TextToken:
    """A token's place in the text, and whether it is a further piece of the word before it."""

    start: int
    end: int
    continues_word: bool


@dataclass(frozen=True)
class _LabelledWord:
    start: int
    end: int
    label: str
    score: float


def tokens_of(text: str, encoding: Any) -> list[TextToken]:
    """Return the text's own tokens from an encoding of the tokenizers library, without those put around it."""
    tokens: list[TextToken] = []
    previous_word = None
    for spelling, word, (start, end) in zip(encoding.tokens, encoding.word_ids, encoding.offsets, strict=True):
        if word is None:
            continue
        # A tokenizer that splits only at spaces has a word's punctuation, or a whole Chinese sentence, in one "word".
        is_inside_letters = start > 0 and start < len(text) and _is_letter(text[start - 1]) and _is_letter(text[start])
        shares_character = bool(tokens) and start < tokens[-1].end
        continues_word = word == previous_word and (spelling.startswith("##") or is_inside_letters or shares_character)
        tokens.append(TextToken(start, end, continues_word))
        previous_word = word
    return tokens


def _is_letter(character: str) -> bool:
    """Return whether a character can be inside a word of a script that puts spaces between its words."""
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"


def find_entities(
    text: str, tokens: Sequence[TextToken], scores: Array, labels: Sequence[str], aggregation: Aggregation
) -> list[Entity]:
    """Return the entities, given each token's probability of each label, [tokens, labels]."""
    entities = []
    for words in _runs_of_one_entity(list(_label_words(tokens, scores, labels, aggregation))):
        label = _without_prefix(words[0].label)
        span = text[words[0].start : words[-1].end]
        stripped = span.strip()
        if label != _OUTSIDE and stripped:
            start = words[0].start + len(span) - len(span.lstrip())
            score = statistics.fmean(word.score for word in words)
            entities.append(Entity(label, start, start + len(stripped), stripped, score))
    return entities


def _label_words(
    tokens: Sequence[TextToken], scores: Array, labels: Sequence[str], aggregation: Aggregation
) -> Iterator[_LabelledWord]:
    """Yield each word with one label. With the aggregation `simple`, each token counts as a word."""
    firsts = [index for index, token in enumerate(tokens) if aggregation == "simple" or not token.continues_word]
    for first, end in zip(firsts, [*firsts[1:], len(tokens)], strict=False):
        pieces = scores[first:end]
        if aggregation == "average":
            word_scores = pieces.mean(axis=0)
        elif aggregation == "max":
            word_scores = pieces[pieces.max(axis=1).argmax()]
        else:
            word_scores = pieces[0]
        best = int(word_scores.argmax())
        yield _LabelledWord(tokens[first].start, tokens[end - 1].end, labels[best], float(word_scores[best]))


def _runs_of_one_entity(words: Sequence[_LabelledWord]) -> list[list[_LabelledWord]]:
    """Group neighbours of one kind, unless a prefix of the BIO, BIOES or BILOU scheme parts them."""
    runs: list[list[_LabelledWord]] = []
    for word in words:
        if runs and _continues(runs[-1][-1].label, word.label):
            runs[-1].append(word)
        else:
            runs.append([word])
    return runs


def _continues(previous_label: str, label: str) -> bool:
    is_parted = label.startswith(_STARTING_PREFIXES) or previous_label.startswith(_ENDING_PREFIXES)
    return not is_parted and _without_prefix(label) == _without_prefix(previous_label)


def _without_prefix(label: str) -> str:
    return label[2:] if label.startswith(_PREFIXES) else label
