"""Data set readers and the export writer."""
