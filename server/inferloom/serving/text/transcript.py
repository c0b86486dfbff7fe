"""Generated tokens to text, one at a time. Both a character and a stop string may span tokens."""

from collections.abc import Sequence

from inferloom.serving.text.tokeniser import Vocabulary

# What a character decodes to while some of its bytes are still to come.
_INCOMPLETE = "\ufffd"
# So many tokens that each end inside a character are taken to be no text.
_MOST_UNREAD = 64


class Transcript:
    """The parts that it gives add up to the text of all the tokens, as far as the first stop string.

    `continues` says that they follow other text, since some tokenisers drop the space before a first word.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], continues: bool) -> None:
        self._vocabulary, self._stops = vocabulary, stops
        # The latest tokens whose text has been taken, with that text, and the tokens since.
        self._read = vocabulary.some_word if continues else []
        self._read_text = vocabulary.decode(self._read)
        self._unread: list[int] = []
        # How much of their text has been taken already.
        self._taken = 0
        # Text that may be the start of a stop string.
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        if not self._vocabulary.has_text(token):
            return ""
        self._unread.append(token)
        text = self._unread_text()
        if text.endswith(_INCOMPLETE) and len(self._unread) < _MOST_UNREAD:
            new = text.rstrip(_INCOMPLETE)[self._taken :]
            self._taken += len(new)
        else:
            new = text[self._taken :]
            self._read, self._unread, self._taken = self._unread, [], 0
            self._read_text = self._vocabulary.decode(self._read)
        return self._release(new) if self._stops else new

    def finish(self) -> str:
        """What was held back."""
        if self.has_stopped:
            return ""
        return self._held + (self._unread_text()[self._taken :] if self._unread else "")

    def _unread_text(self) -> str:
        return self._vocabulary.decode(self._read + self._unread)[len(self._read_text) :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
