"""Turning tokens into text as they come, without splitting a character or showing a stop string."""

from collections.abc import Callable, Sequence

# What a decoder writes for the bytes of a character that is not whole.
_REPLACEMENT = "\ufffd"


class Pieces:
    """The text of the tokens that follow ``context``, up to the first of the strings ``stop``."""

    def __init__(
        self, decode: Callable[[list[int]], str], context: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._decode, self._stop = decode, stop
        # How a token is spelled, such as with a space or without, may depend on the one before it.
        self._context, self._waiting = list(context), list[int]()
        self._held = ""
        """Text that may be the beginning of a stop string."""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """Return the text that this token makes certain, which may be none."""
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._waiting = self._waiting, []
        return self._before_stop(text)

    def finish(self) -> str:
        """Return the rest. The bytes of a character that was cut off are dropped."""
        if self.has_stopped:
            return ""
        return self._before_stop(self._waiting_text().rstrip(_REPLACEMENT)) + self._held

    def _waiting_text(self) -> str:
        known = self._decode(self._context).rstrip(_REPLACEMENT)
        return self._decode(self._context + self._waiting)[len(known) :]

    def _before_stop(self, new: str) -> str:
        text = self._held + new
        found = [text.index(stop) for stop in self._stop if stop in text]
        if found:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        begun = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        end = next(begun, len(text))
        self._held = text[end:]
        return text[:end]
