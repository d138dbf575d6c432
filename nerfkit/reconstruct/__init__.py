"""From a capture to a video, a model and a page, by way of the other commands."""
