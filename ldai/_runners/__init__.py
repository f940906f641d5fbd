"""Model calls: the runner types, their adapter, tools and the tool loop."""
