"""Event loops, threads, deadlines and process lifecycle."""
