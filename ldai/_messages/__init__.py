"""What gets judged, and how it is shown to a judge."""
