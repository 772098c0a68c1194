"""The five stages. Each reads the project's files and writes its outputs into a given folder."""
