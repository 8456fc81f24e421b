"""Users of the operators that check and time them: the tuner, and the back ends' self-check."""
