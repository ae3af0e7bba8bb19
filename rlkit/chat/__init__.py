"""Messages to token ids, and sampled ids to a message, in the format of a model's own chat template."""

from rlkit.chat.messages import MALFORMED, Message, Tools, as_messages, pictures_in, text_of
from rlkit.chat.processor import Processor
from rlkit.chat.reasoning import split_reasoning
from rlkit.chat.renderer import Context, Renderer
from rlkit.chat.turns import end_tokens

__all__ = [
    "MALFORMED",
    "Context",
    "Message",
    "Processor",
    "Renderer",
    "Tools",
    "as_messages",
    "end_tokens",
    "pictures_in",
    "split_reasoning",
    "text_of",
]
