"""Taking token ids in place of a text, once they are seen to come from this model's tokenizer.

Another tokenizer's ids are often in range too, and would give a vector of nonsense without any error.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.tasks.text_encoder import TokenRow

_MEND = "Send the text itself. In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."


def row_from_ids(ids: Sequence[int], tokenizer: Any, max_tokens: int) -> TokenRow:
    """Return the row for a text's ids, which include its special tokens. `tokenizer` is one of the library's."""
    if not ids:
        raise InputError("the list of token ids is empty")
    opening, closing = _special_tokens_around_text(tokenizer)
    is_truncated = len(ids) > max_tokens
    ending = list(ids[len(ids) - len(closing) :])
    kept = [*ids[: max_tokens - len(closing)], *ending] if is_truncated else list(ids)

    if max(ids) >= tokenizer.get_vocab_size():
        raise _foreign_ids(f"it has no token {max(ids)}")
    if kept[: len(opening)] != opening or ending != closing:
        pattern = ", ".join([*map(str, opening), "...", *map(str, closing)])
        raise _foreign_ids(f"its ids for a text are [{pattern}]")
    # Without special tokens, the only sign is that the tokenizer would split the same text in the same way.
    if not opening and not closing and tokenizer.encode(tokenizer.decode(kept, skip_special_tokens=False)).ids != kept:
        raise _foreign_ids("it would split their text in another way")
    return TokenRow(kept, [0] * len(kept), is_truncated)


def _special_tokens_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before every text, and those that it puts after it."""
    encoded = tokenizer.encode("a")
    opening_count = len(list(itertools.takewhile(bool, encoded.special_tokens_mask)))
    closing_count = sum(encoded.special_tokens_mask) - opening_count
    return encoded.ids[:opening_count], encoded.ids[len(encoded.ids) - closing_count :]


def _foreign_ids(reason: str) -> InputError:
    return InputError(f"these token ids are not from this model's tokenizer: {reason}. {_MEND}")
