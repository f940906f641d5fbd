"""The HTML report. Templates render the summary, and scripts render the rows from embedded JSON."""
