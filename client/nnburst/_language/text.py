"""Turns tokens into text as they come."""

from collections.abc import Sequence
from typing import Any

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class TextDecoder:
    """It decodes one token at a time, so the text does not depend on how the tokens arrive."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        # A token's text depends on what precedes it: SentencePiece drops the first one's space.
        self._context, self._context_text = list(prompt), self._decode(prompt)
        self._undecoded: list[int] = []
        self._text = ""
        self._has_ended = False

    def add(self, tokens: Sequence[int]) -> bool:
        """No tokens mean the end. Returns whether it wants more."""
        for token in tokens:
            self._undecoded.append(token)
            if (text := self._new_text()) and not text.endswith(_PART_OF_A_CHARACTER):
                self._append(text)
                if self._has_ended:
                    return False
        if not tokens:
            self._append(self._new_text())
            self._has_ended = True
        return not self._has_ended

    def take(self) -> str:
        """The text that is ready. What may be the start of a stop text stays behind."""
        text, end = self._text, len(self._text)
        for stop in () if self._has_ended else self._stop:
            starts = range(max(0, len(text) - len(stop) + 1), end)
            end = next((start for start in starts if stop.startswith(text[start:])), end)
        self._text = text[end:]
        return text[:end]

    def _new_text(self) -> str:
        text = self._decode(self._context + self._undecoded)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._undecoded)  # A stray byte has spoilt the bytes before it.

    def _append(self, text: str) -> None:
        self._context, self._undecoded = self._undecoded, []
        self._context_text = self._decode(self._context)
        searched = len(self._text)
        self._text += text
        places = (self._text.find(stop, max(0, searched - len(stop))) for stop in self._stop)
        if found := [place for place in places if place >= 0]:
            self._text, self._has_ended = self._text[: min(found)], True

    def _decode(self, tokens: Sequence[int]) -> str:
        # The clean-up would take back a space that has already been sent.
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
