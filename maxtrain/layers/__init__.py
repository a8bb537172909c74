"""The decoder's layers. They see specs, never the config or a family's name."""
