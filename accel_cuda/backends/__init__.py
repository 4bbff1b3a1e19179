"""One file per kernel family. Each imports without its package or a GPU."""
