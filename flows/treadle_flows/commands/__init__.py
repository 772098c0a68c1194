"""One module per subcommand of `treadle`, each with a function `main`."""
