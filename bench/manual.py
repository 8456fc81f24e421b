"""The model and the text on which perplexity is measured: topics of Python's reference manual."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["assignment", "calls", "comparisons", "execmodel", "import", "naming", "try", "types"]
LENGTH = 512  # tokens of each
