"""A model's surface: depth maps, their fusion into a mesh, and segmenting the subject from it."""
