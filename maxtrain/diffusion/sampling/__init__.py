"""From prompts and noise to files of pictures and clips."""
