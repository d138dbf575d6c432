"""What is made from a trained model: images, videos, scores, meshes, the viewer and the report."""
