"""An OpenAI-style HTTP front over `AsyncLLMEngine`. It needs the extra `server`."""

from pagedkv.server.app import create_app

__all__ = ["create_app"]
