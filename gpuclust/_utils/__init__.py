"""Input conversion, validation and other helpers that every algorithm uses."""
