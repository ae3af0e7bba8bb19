from rlkit.chat import Renderer as Chat

__all__ = ["Chat"]
