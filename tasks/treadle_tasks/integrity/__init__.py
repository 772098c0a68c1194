"""What DVC takes on trust: that its cache is sound, and that a stage's inputs stand still."""
