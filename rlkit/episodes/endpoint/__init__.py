"""The HTTP server through which agents reach their episodes, in the formats of OpenAI's and Anthropic's APIs."""

from rlkit.episodes.endpoint.server import Server

__all__ = ["Server"]
