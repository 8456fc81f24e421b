"""HTTP in a process of its own, since it takes an interpreter as long as the engine does::

    `pagedkv serve` (parent.py)                  its child (child.py)
    AsyncLLMEngine <-- Host <======= Link =======> RemoteEngine <-- the app <-- uvicorn

The child parses requests, renders conversations and writes events. Each side ends when the other
one's end of the link closes.
"""
