"""The machine: its device nodes, chip family and CANN release, and the vendor's library."""
