"""What a model is turned into: pictures, videos and scores."""
