"""What a training loop needs of an engine: new weights, and the loan of its memory."""

from pagedkv.engine.training.trainee import Trainee

__all__ = ["Trainee"]
