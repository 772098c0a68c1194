"""What a deployed run works with: the checkout, its snapshot, a workspace and the shared store."""
