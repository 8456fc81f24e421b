"""Launch settings: the rules that choose them, and the files of tuned ones. Needs no Triton."""
