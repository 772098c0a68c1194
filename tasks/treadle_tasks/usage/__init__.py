"""Using a published model: predictions for new inputs, and export."""
