"""From a conversation to a prompt, and from the model's text back to a message.

It is the one way that `LLM.chat`, the server and the CLI take.
"""
