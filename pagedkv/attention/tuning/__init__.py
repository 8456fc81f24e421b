"""Launch settings that were measured on a card: their files, their lookup, and the sweep."""
