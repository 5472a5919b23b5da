"""The commands and their output. Each command is a module with a `main`, imported only when it runs."""
