"""What each pipeline stage does: files in, files out."""
