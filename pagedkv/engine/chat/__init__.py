"""From a conversation to a prompt: the one way that `LLM.chat`, the server and the CLI take."""
