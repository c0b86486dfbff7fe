"""Text tasks. What a model does with text follows from the files that come with it."""
