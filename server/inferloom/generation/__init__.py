"""Token generation: a `Decoder` runs a network for many streams at once, and a `Generator` schedules them.

Nothing here knows text. A stream's `Reader` chooses each token from the logits.
"""

from inferloom.generation.decoder import Decoder, NotADecoderError
from inferloom.generation.generator import Generator
from inferloom.generation.recognition import find_decoder, is_decoder
from inferloom.generation.scheduler import Limits
from inferloom.generation.streams import Reader, Stream

__all__ = ["Decoder", "Generator", "Limits", "NotADecoderError", "Reader", "Stream", "find_decoder", "is_decoder"]
