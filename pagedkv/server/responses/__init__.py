"""OpenAI's Responses API, without stored state: a chat of one choice, in other words."""
