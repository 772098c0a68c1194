"""When and where stages run, and the `treadle` command."""
