"""What `self.log` records, and how it becomes step values and epoch means."""
