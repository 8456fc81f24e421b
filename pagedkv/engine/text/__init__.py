"""From tokens to text, a piece at a time."""
