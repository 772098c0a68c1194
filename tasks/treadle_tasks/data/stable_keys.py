"""How `stable_split` tells the stages which samples a user's DataModule has put where."""

from treadle_tasks.data.formats import Array

latest: list[Array] = []
"""The hashed keys of the last call's training, validation and test samples."""
